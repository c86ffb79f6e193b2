"""Optimizers, update styles and reads of a model, which the tests of plain loops combine."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer

from avalanche_sparsegpm import ProjectionMemory
from tests.helpers import build_mlp, compute_outputs, compute_relative_error, make_random_tasks

OLD, NEW, _ = make_random_tasks()


class ScheduleFreeSGD(Optimizer):
    """Defazio et al. (2024): the weights are y = 0.1·z + 0.9·x in train mode, and the average x of z in eval mode."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "step_count": 0, "train_mode": False})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step_count"] += 1
            for y in group["params"]:
                z = self.state[y].setdefault("z", y.clone())
                x = (y - 0.1 * z) / 0.9
                z.sub_(y.grad, alpha=group["lr"])
                y.copy_(0.1 * z + 0.9 * x.lerp(z, 1 / group["step_count"]))

    @torch.no_grad()
    def train(self, mode=True):
        for group in self.param_groups:
            for parameter in group["params"] if group["train_mode"] != mode else ():
                parameter.lerp_(self.state[parameter].get("z", parameter), 0.1 if mode else -1 / 9)
            group["train_mode"] = mode

    def eval(self):
        self.train(False)


def list_trainable_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def build_protected_model(rule, adapter=None):
    model, memory = build_mlp(), ProjectionMemory(rule)
    memory.update(model, [OLD[0]], outputs_are_logits=True)
    if adapter == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=["0", "2", "4"]))
    return model, memory


def measure_drift(model):
    return compute_relative_error(compute_outputs(model, OLD[0]), compute_outputs(build_mlp(), OLD[0]))


class Loop:
    """One optimizer and the usual order of calls. Subclasses vary both.

    Attributes:
        optimizers: The first is passed to `protecting`.
        before_backward: Called between the forward and the backward pass.
    """

    def __init__(self, model, create_optimizer):
        self.model, self.parameters = model, list_trainable_parameters(model)
        self.optimizers = [create_optimizer(parameters) for parameters in self.split_parameters()]
        self.before_backward = lambda: None

    def split_parameters(self):
        return [self.parameters]

    def compute_gradients(self):
        self.model.zero_grad()
        loss = F.cross_entropy(self.model(NEW[0]), NEW[1])
        self.before_backward()
        loss.backward()
        return loss

    def run_iteration(self):
        self.compute_gradients()
        for optimizer in self.optimizers:
            optimizer.step()

    def run_iterations(self, count):
        for _ in range(count):
            self.run_iteration()


class ClosureLoop(Loop):
    def run_iteration(self):
        self.optimizers[0].step(self.compute_gradients)
        self.model.zero_grad()


class TwoOptimizerLoop(Loop):
    def split_parameters(self):
        return [self.parameters[:2], self.parameters[2:]]


class AddedGroupLoop(Loop):
    def split_parameters(self):
        return [self.parameters[-2:]]

    def run_iteration(self):
        super().run_iteration()
        if len((optimizer := self.optimizers[0]).param_groups) == 1:
            optimizer.add_param_group({"params": self.parameters[:-2]})


class BackwardHookLoop(Loop):
    """Each parameter has an optimizer that steps inside the backward pass."""

    def __init__(self, model, create_optimizer):
        super().__init__(model, create_optimizer)
        for parameter, optimizer in zip(self.parameters, self.optimizers, strict=True):
            parameter.register_post_accumulate_grad_hook(partial(self.run_step, optimizer))

    def split_parameters(self):
        return [[parameter] for parameter in self.parameters]

    def run_step(self, optimizer, _):
        optimizer.step()
        optimizer.zero_grad()

    def run_iteration(self):
        self.compute_gradients()


class PartlyManualLoop(Loop):
    """The optimizer has the last layer. The others are updated by hand, and their gradients cleared at once."""

    def split_parameters(self):
        return [self.parameters[-2:]]

    def run_iteration(self):
        self.compute_gradients()
        for parameter in self.parameters[:-2]:
            parameter.data -= self.optimizers[0].param_groups[0]["lr"] * parameter.grad
            parameter.grad = None
        self.optimizers[0].step()


LOOPS = {
    "sgd": partial(Loop, create_optimizer=partial(SGD, lr=0.05, momentum=0.5)),
    "adamw": partial(Loop, create_optimizer=partial(AdamW, lr=0.01, weight_decay=0.1)),
    "closure": partial(ClosureLoop, create_optimizer=partial(Adam, lr=0.01)),
    "lbfgs": partial(ClosureLoop, create_optimizer=partial(LBFGS, max_iter=3, line_search_fn="strong_wolfe")),
    "two optimizers": partial(TwoOptimizerLoop, create_optimizer=partial(Adam, lr=0.01)),
    "added group": partial(AddedGroupLoop, create_optimizer=partial(Adam, lr=0.01)),
    "backward hooks": partial(BackwardHookLoop, create_optimizer=partial(Adam, lr=0.01)),
    "partly manual": partial(PartlyManualLoop, create_optimizer=partial(SGD, lr=0.1)),
    "schedule-free": partial(Loop, create_optimizer=partial(ScheduleFreeSGD, lr=0.2)),
}


def evaluate_model(model, context=torch.no_grad):
    with context():
        model.eval()(OLD[0])
    model.train()


def scale_weights(model):
    """Stands for averaged weights."""
    return [0.9 * parameter.detach() for parameter in list_trainable_parameters(model)]


def evaluate_swapped_weights(model):
    originals = [parameter.detach().clone() for parameter in list_trainable_parameters(model)]
    for weights in (scale_weights(model), originals):
        for parameter, values in zip(list_trainable_parameters(model), weights, strict=True):
            parameter.data.copy_(values)
        evaluate_model(model)


def evaluate_loaded_weights(model):
    saved = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: 0.9 * values for name, values in saved.items()})
    evaluate_model(model)
    model.load_state_dict(saved)


def evaluate_merged_adapter(model):
    getattr(model, "merge_adapter", tuple)()
    evaluate_model(model)
    getattr(model, "unmerge_adapter", tuple)()


# These write no weights, and may therefore also run between a forward and a backward pass.
PURE_READS = {
    "evaluation": evaluate_model,
    "inference mode": partial(evaluate_model, context=torch.inference_mode),
    "evaluation with gradients": partial(evaluate_model, context=torch.enable_grad),
    "evaluation in train mode": torch.no_grad()(lambda model: model(OLD[0])),
    "state_dict": lambda model: model.state_dict(),
    "deepcopy": copy.deepcopy,
}
READS = PURE_READS | {
    "swapped weights": evaluate_swapped_weights,
    "loaded weights": evaluate_loaded_weights,
    "merged adapter": evaluate_merged_adapter,
}
