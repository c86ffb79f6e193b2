"""Builds a minimal instance of each Avalanche strategy and plugin, combined with this package's plugins."""

import inspect
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torchvision
from avalanche import models, training
from avalanche.core import BasePlugin, SupervisedPlugin
from avalanche.evaluation.metrics import loss_metrics
from avalanche.models.packnet import PackNetModel, PackNetPlugin
from avalanche.training import plugins as stock
from avalanche.training.plugins import bic
from avalanche.training.supervised import ar1, l2p
from avalanche.training.supervised.lamaml_v2 import LaMAML
from avalanche.training.templates import BaseTemplate
from torch import nn

INPUT_SIZE, WIDTH, CLASS_COUNT = 24, 32, 4
WITH_TASK_LABELS = {"PNNStrategy", "PackNet", "PackNetPlugin", "ExpertGateStrategy", "LaMAML"}


def list_exported_classes():
    """Maps names to the strategy and plugin classes that Avalanche exports, plus two that it does not export."""
    classes_by_name = {"LaMAML": LaMAML, "PackNetPlugin": PackNetPlugin}
    for module in (training, training.supervised, stock):
        classes = inspect.getmembers(module, inspect.isclass)
        classes_by_name |= {name: cls for name, cls in classes if issubclass(cls, BaseTemplate | BasePlugin)}
    return {
        name: classes_by_name[name]
        for name in sorted(classes_by_name, key=str.lower)
        if classes_by_name[name] is not SupervisedPlugin
    }


def make_backbone():
    return nn.Sequential(nn.Linear(INPUT_SIZE, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())


class Classifier(nn.Module, models.BaseModel):
    def __init__(self):
        super().__init__()
        self.features, self.classifier = make_backbone(), nn.Linear(WIDTH, CLASS_COUNT)

    def forward(self, x):
        return self.classifier(self.features(x))

    def get_features(self, x):
        return self.features(x)


class MultiHead(models.MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.max_class_label = CLASS_COUNT
        self.features, self.heads = make_backbone(), nn.ModuleList(nn.Linear(WIDTH, CLASS_COUNT) for _ in range(2))

    def forward_single_task(self, x, task_label):
        return self.heads[task_label](self.features(x))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.feature_module, self.encoder, self.decoder = nn.Identity(), make_backbone(), nn.Linear(WIDTH, INPUT_SIZE)

    def forward(self, x):
        return self.decoder(self.encoder(x))


class VariationalAutoencoder(Autoencoder):
    def forward(self, x):
        mean = self.encoder(x)
        return self.decoder(mean + 0.1 * self.training * torch.randn_like(mean)), mean, torch.zeros_like(mean)

    def generate(self, batch_size):
        return self.decoder(torch.randn(batch_size, WIDTH)).detach()


class SmallMobileNet(nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.lat_features, self.end_features = make_backbone()[:2], nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU())
        self.output = nn.Linear(WIDTH, CLASS_COUNT, bias=False)

    def forward(self, x, latent_input=None, return_lat_acts=False):
        latent = self.lat_features(x)
        logits = self.output(self.end_features(latent if latent_input is None else torch.cat([latent, latent_input])))
        return (logits, latent) if return_lat_acts else logits


class SmallPromptedNet(nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.prompt, self.layers = nn.Parameter(torch.zeros(INPUT_SIZE)), make_backbone()
        self.widen, self.head = nn.Linear(WIDTH, 768), nn.Identity()

    def forward(self, x, **_):
        return {"logits": self.head(self.widen(self.layers(x + self.prompt))), "reduce_sim": 0}


class SmallAlexNet(nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(INPUT_SIZE, 1), nn.Linear(1, 256 * 36), nn.Unflatten(1, (256, 6, 6)))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(nn.Linear(256, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASS_COUNT))

    def forward(self, x):
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


def _make_scheduler(*args, verbose=False, **options):
    return torch.optim.lr_scheduler.MultiStepLR(*args, **options)


@contextmanager
def patch_avalanche():
    """Replaces the models that three strategies download with stubs, and drops BiC's obsolete `verbose` argument."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(bic, "MultiStepLR", _make_scheduler))
        stack.enter_context(patch.object(ar1, "MobilenetV1", SmallMobileNet))
        stack.enter_context(patch.object(l2p, "create_model", SmallPromptedNet))
        stack.enter_context(patch.object(torchvision.models, "alexnet", SmallAlexNet))
        yield


def _make_generator_strategy():
    return _instantiate_strategy(
        training.VAETraining, [stock.GenerativeReplayPlugin()], VariationalAutoencoder(), criterion=None
    )


def _make_class_mean_model_factory(classifier):
    return lambda: models.TrainEvalModel(make_backbone(), nn.Linear(WIDTH, CLASS_COUNT), classifier())


_MODELS = {
    "AETraining": Autoencoder,
    "ExpertGateStrategy": lambda: models.ExpertGate((INPUT_SIZE,), "cpu"),
    "FeatureDistillationPlugin": lambda: models.FeatureExtractorModel(make_backbone(), nn.Linear(WIDTH, CLASS_COUNT)),
    "LaMAML": MultiHead,
    "PNNStrategy": lambda: models.PNN(2, INPUT_SIZE, WIDTH),
    "SCR": lambda: models.SCRModel(make_backbone(), nn.Linear(WIDTH, 8)),
    "VAETraining": VariationalAutoencoder,
    **dict.fromkeys(["PackNet", "PackNetPlugin"], lambda: PackNetModel(Classifier())),
    **dict.fromkeys(
        ["CurrentDataNCMUpdate", "MemoryNCMUpdate", "NCMOracle"], _make_class_mean_model_factory(models.NCMClassifier)
    ),
    **dict.fromkeys(
        ["CurrentDataFeCAMUpdate", "MemoryFeCAMUpdate", "FeCAMOracle"],
        _make_class_mean_model_factory(models.FeCAMClassifier),
    ),
}

# Passed to each constructor that has a parameter of that name.
_ARGUMENTS = {
    **dict.fromkeys(["mem_size", "memory_size", "rm_sz", "max_buffer_size"], 8),
    **dict.fromkeys(["patterns_per_exp", "patterns_per_experience", "sample_size", "subsample"], 4),
    **dict.fromkeys(["batch_size_mem", "buffer_mb_size", "temperature", "ae_latent_dim", "n_inner_updates"], 2),
    **dict.fromkeys(["stage_2_epochs", "post_prune_epochs", "n_inner_steps", "ae_train_epochs"], 1),
    "delta_t": 1,
    "mem_strength": 1,
    **dict.fromkeys(["ewc_lambda", "si_lambda", "lambda_e", "alpha", "eps", "alpha_init"], 0.1),
    **dict.fromkeys(["memory_strength", "prune_proportion", "val_percentage"], 0.5),
    **dict.fromkeys(["n_classes", "num_classes", "p_size"], CLASS_COUNT),
    **{"cwr_layer_name": "classifier", "input_size": [INPUT_SIZE], "fixed_memory": True, "buffer_transform": None},
    **{"val_stream_name": "train", "metric_name": "Loss_Stream", "model_name": "small", "use_cls_features": False},
}


def _select_arguments(cls):
    return {name: _ARGUMENTS[name] for name in inspect.signature(cls.__init__).parameters if name in _ARGUMENTS}


def _instantiate_strategy(avalanche_class, plugins, network, optimizer=None, **options):
    parameters = inspect.signature(avalanche_class.__init__).parameters
    optimizer = optimizer or torch.optim.SGD(network.parameters(), 0.02)
    common = {"model": network, "optimizer": optimizer, "criterion": nn.CrossEntropyLoss(), "evaluator": None}
    common |= {"train_mb_size": 4, "train_epochs": 2, "eval_mb_size": 8, "plugins": plugins, "device": "cpu"}
    arguments = (
        {name: value for name, value in common.items() if name in parameters}
        | _select_arguments(avalanche_class)
        | options
    )
    return avalanche_class(
        **{name: value for name, value in arguments.items() if value is not None or name != "criterion"}
    )


def _get_strategy_options(name, model):
    match name:
        case "AETraining" | "VAETraining":
            return {"criterion": None}
        case "AR1":
            return {"freeze_below_layer": "end_features.0", "lr": 0.02, "inc_lr": 0.02}
        case "GSS_greedy":
            return {"mem_size": 64, "train_epochs": 5}  # mem_size must exceed the minibatch size
        case "ER_AML":
            return {"feature_extractor": model.features, "mem_size": 16}
        case "GenerativeReplay":
            return {"generator_strategy": _make_generator_strategy()}
        case "ICaRL":
            return {"feature_extractor": model.features, "classifier": model.classifier}
        case "LearningToPrompt":
            return {"lr": 1e-4}
        case "StreamingLDA":
            return {"slda_model": model, "input_size": CLASS_COUNT}
    return {}


def build_strategy(name, package_plugins):
    """Builds the strategy `name`, or `Naive` with the plugin `name`. `package_plugins` come first in its plugins."""
    avalanche_class, model = list_exported_classes()[name], _MODELS.get(name, Classifier)()
    if issubclass(avalanche_class, BaseTemplate):
        return _instantiate_strategy(
            avalanche_class, list(package_plugins), model, **_get_strategy_options(name, model)
        )
    optimizer, arguments, other_plugins, options = (
        torch.optim.SGD(model.parameters(), 0.02),
        _select_arguments(avalanche_class),
        [],
        {},
    )
    match name:
        case "CWRStarPlugin":
            arguments["model"] = model
        case "EarlyStoppingPlugin":
            arguments |= {"mode": "min", "patience": 2}
            options = {"evaluator": stock.EvaluationPlugin(loss_metrics(stream=True)), "eval_every": 1}
        case "GenerativeReplayPlugin":
            arguments["generator_strategy"] = _make_generator_strategy()
        case "GSS_greedyPlugin":
            arguments["mem_size"], options["train_epochs"] = 64, 5
        case "LRSchedulerPlugin":
            arguments["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        case "RARPlugin":
            arguments["batch_size_mem"] = 4
        case "TrainGeneratorAfterExpPlugin":
            other_plugins = [stock.GenerativeReplayPlugin(_make_generator_strategy())]
    plugin = avalanche_class(**arguments)
    if callable(plugin):  # the plugin is also the criterion
        options["criterion"] = plugin
    return _instantiate_strategy(
        training.Naive, [*package_plugins, *other_plugins, plugin], model, optimizer, **options
    )
