"""A minimal configuration of each PEFT method and of each option of `LoraConfig`."""

import copy
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import peft
import torch
import transformers as hf
from peft.tuners import lora
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.corda import preprocess_corda

from ..families import compute_loss, make_batch

WIDTH = 32
TARGETS = ["q_proj", "v_proj"]
_SIZES = {"vocab_size": 24, "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1, "use_cache": False}


@cache
def _build_template(family):
    torch.manual_seed(0)
    if family == "mixtral":
        return hf.MixtralForCausalLM(hf.MixtralConfig(**_SIZES, num_local_experts=3))
    if family == "gpt2":
        tokens = {"vocab_size": 24, "bos_token_id": 1, "eos_token_id": 2}
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=WIDTH, n_layer=1, n_head=2, n_positions=8, **tokens))
    options = {"tie_word_embeddings": family == "tied", "attention_bias": family == "bias"}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_SIZES, **options))


def build_model(family="llama"):
    model = copy.deepcopy(_build_template(family))
    torch.manual_seed(1)
    return model.eval()


class Configuration(NamedTuple):
    """`wrap` adds the adapter to a model of `family`, whose forward pass then also needs `arguments`."""

    wrap: Callable
    family: str = "llama"
    arguments: dict = {}


def _create_method(peft_type, arguments=None, **options):
    def wrap(model):
        config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft_type]
        names = {field.name for field in fields(config_class)}
        defaults = {"target_modules": TARGETS, "r": 4, "num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}
        defaults = {name: value for name, value in defaults.items() if name in names}
        return peft.get_peft_model(model, config_class(**defaults | options))

    return Configuration(wrap, arguments=arguments or {})


def _create_lora(family="llama", prepare=None, finish=None, **options):
    def wrap(model):
        config = peft.LoraConfig(**{"r": 4, "target_modules": TARGETS} | copy.deepcopy(options))
        if prepare is not None:
            prepare(model, config)
        model = peft.get_peft_model(model, config)
        if finish is not None:
            finish(model)
        return model

    return Configuration(wrap, family)


def _run_calibration(model):
    return model(input_ids=torch.arange(24).repeat(4)[torch.randperm(96)].view(1, -1)).logits


def _prepare_covariances(preprocess):
    return lambda model, config: preprocess(model, config, run_model=lambda: _run_calibration(model))


def _prepare_gradients(model, config):
    peft.preprocess_loraga(model, config, lambda: compute_loss(_run_calibration(model)).backward())
    model.zero_grad()


def _initialize_eva(model):
    batches = [{"input_ids": torch.randint(24, (4, 8))}] * 2
    peft.initialize_lora_eva_weights(model, batches, show_progress_bar=False)


def _wrap_saved_adapters(wrap):
    """Returns a configuration that combines two trained adapters, which PEFT loads only from directories."""

    def wrap_model(model):
        with TemporaryDirectory() as directory:
            paths = [str(Path(directory, name)) for name in ("first", "second")]
            for path in paths:
                _create_lora(init_lora_weights=False).wrap(build_model()).save_pretrained(path)
            return wrap(model, paths)

    return Configuration(wrap_model)


def _wrap_xlora(model, paths):
    adapters = {str(index): path for index, path in enumerate(paths)}
    return peft.get_peft_model(model, peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=WIDTH, adapters=adapters))


def _wrap_arrow(model, paths):
    model = peft.create_arrow_model(model, paths, peft.ArrowConfig(top_k=1))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    return model


_TASK_IDS = {"task_ids": torch.zeros(2, dtype=torch.long)}
_METHOD_OPTIONS = {
    "ADALORA": {"r": 8, "init_r": 4, "target_r": 2, "total_step": 10},
    "ADAMSS": {"num_subspaces": 2},
    "ADAPTION_PROMPT": {"target_modules": None, "adapter_len": 2, "adapter_layers": 1},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [3, 4], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
    "FOURIERFT": {"n_frequency": 16},
    "FROD": {"progressbar": False},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MULTITASK_PROMPT_TUNING": {"arguments": _TASK_IDS},
    "OFT": {"oft_block_size": 0},
    "P_TUNING": {"encoder_hidden_size": 8},
    "POLY": {"arguments": _TASK_IDS},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 9]},
    "VBLORA": {"num_vectors": 4, "vector_length": 8},
    "WAVEFT": {"n_frequency": 16},
}
METHODS = {method.value: _create_method(method, **_METHOD_OPTIONS.get(method.value, {})) for method in peft.PeftType}
METHODS["XLORA"] = _wrap_saved_adapters(_wrap_xlora)

# The text before "=" or " " is the name of a field of `LoraConfig`.
LORA_OPTIONS = {
    "r": _create_lora(r=1),
    "lora_alpha": _create_lora(lora_alpha=32),
    "lora_dropout": _create_lora(lora_dropout=0.1),
    "use_rslora": _create_lora(use_rslora=True),
    "rank_pattern": _create_lora(rank_pattern={"q_proj": 2}),
    "alpha_pattern": _create_lora(alpha_pattern={"q_proj": 2}),
    "fan_in_fan_out": _create_lora("gpt2", target_modules=["c_attn"], fan_in_fan_out=True),
    "target_modules=all-linear": _create_lora(target_modules="all-linear"),
    "target_modules with a tied head": _create_lora("tied", target_modules=["lm_head"]),
    "target_modules with an embedding": _create_lora(target_modules=["embed_tokens"]),
    "exclude_modules": _create_lora(exclude_modules=["q_proj"]),
    "layers_to_transform": _create_lora(layers_to_transform=[0]),
    "layers_pattern": _create_lora(layers_to_transform=[0], layers_pattern="layers"),
    "layer_replication": _create_lora(layer_replication=[(0, 1), (0, 1)]),
    "target_parameters": _create_lora(
        "mixtral", target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    ),
    "target_parameters with a matrix": _create_lora(target_modules=[], target_parameters=["up_proj.weight"]),
    "modules_to_save": _create_lora(modules_to_save=["lm_head", "embed_tokens"]),
    "modules_to_save with a tied head": _create_lora("tied", modules_to_save=["lm_head"]),
    "modules_to_save with a tied embedding": _create_lora("tied", modules_to_save=["embed_tokens"]),
    "modules_to_save with a normalization layer": _create_lora(modules_to_save=["input_layernorm"]),
    "ensure_weight_tying with modules_to_save": _create_lora(
        "tied", modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "ensure_weight_tying with target_modules": _create_lora(
        "tied", target_modules=["embed_tokens"], ensure_weight_tying=True
    ),
    "trainable_token_indices": _create_lora("tied", trainable_token_indices=[3, 9]),
    "bias=all": _create_lora("bias", bias="all"),
    "bias=lora_only": _create_lora("bias", bias="lora_only"),
    "lora_bias": _create_lora("bias", lora_bias=True),
    "use_dora": _create_lora(use_dora=True),
    "use_bdlora": _create_lora(use_bdlora=lora.BdLoraConfig(["q_proj"], ["v_proj"], nblocks=2)),
    "alora_invocation_tokens": _create_lora(alora_invocation_tokens=[10], task_type="CAUSAL_LM"),
    "velora_config": _create_lora(velora_config=lora.VeloraConfig(num_groups=4)),
    "monteclora_config": _create_lora(monteclora_config=peft.MontecloraConfig()),
    "kasa_config": _create_lora(kasa_config=peft.KasaConfig()),
    "arrow_config": _wrap_saved_adapters(_wrap_arrow),
    **{
        f"init_lora_weights={value}": _create_lora(init_lora_weights=value)
        for value in (False, "gaussian", "olora", "pissa", "orthogonal", "mica", "nora")
    },
    "eva_config": _create_lora(
        init_lora_weights="eva", eva_config=peft.EvaConfig(rho=1, tau=0), finish=_initialize_eva
    ),
    "corda_config": _create_lora(
        init_lora_weights="corda",
        corda_config=lora.config.CordaConfig(),
        prepare=_prepare_covariances(preprocess_corda),
    ),
    "astra_config": _create_lora(
        init_lora_weights="astra",
        astra_config=lora.config.AstraConfig(),
        prepare=_prepare_covariances(preprocess_astra),
    ),
    "lora_ga_config": _create_lora(
        init_lora_weights="lora_ga", lora_ga_config=peft.LoraGAConfig(), prepare=_prepare_gradients
    ),
}
# These fields need Megatron, GPTQ, bitsandbytes or a GPU. docs/support.md lists them as untested.
UNTESTED_LORA_FIELDS = {
    *("megatron_config", "megatron_core", "use_qalora", "qalora_group_size", "loftq_config", "runtime_config")
}
CONFIGURATIONS = METHODS | LORA_OPTIONS


def make_inputs(configuration, task):
    return make_batch("llama", task) | configuration.arguments
