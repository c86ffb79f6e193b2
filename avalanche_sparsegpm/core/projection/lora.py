"""Finds the tensors that PEFT has added to a model, by object identity and without importing PEFT.

States are stored under the name of the base layer, never of an adapter, since adapters can be added and removed.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import NO_BIAS, Layer
from ..layers.matrix import Layout
from ..torch_internals import ORIGINAL_MODULE_ATTRIBUTE
from ..tracing.model_inspection import get_named_tensors, unwrap_model

# The attributes through which a PEFT module refers to the module that it wraps.
_WRAPPED_MODULE_ATTRIBUTES = {"base_layer", "base_model", "lora_model", "model", "original_module", "token_adapter"}
# The LoRA variants whose forward pass adds scale·B·A·x and nothing else, as plain LoRA's does.
_LINEAR_VARIANTS = {"ALoraLinearVariant", "MiCALinearVariant", "VeloraLinearVariant"}


class _InterleavedBlocks(Layout):
    """(outputs, rank · blocks) with the block index varying fastest, as PEFT stores the up factors of all experts."""

    def count_outputs(self, shape: Any, blocks: int) -> int:
        return blocks * shape[0]

    def to_matrix(self, weight: Tensor, blocks: int) -> Tensor:
        return weight.unflatten(1, (-1, blocks)).permute(2, 0, 1)

    def from_matrix(self, matrix: Tensor, shape: Any) -> Tensor:
        return matrix.permute(1, 2, 0).reshape(shape)


_INTERLEAVED_BLOCKS = _InterleavedBlocks("interleaved blocks")


class Adapter(NamedTuple):
    """The weight names of two LoRA factors, and of the base weight whose state constrains their product.

    Attributes:
        block_count: The number of independent pairs that the factors hold: one per expert.
        reads_last_axis: With `target_parameters`, whether PEFT takes the base weight's last axis for its inputs.
    """

    down: str
    up: str
    base_weight: str
    scale: float
    block_count: int
    reads_last_axis: bool | None

    def create_layers(self, base: Layer, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Layer, Layer] | None:
        """Returns the layers of the two factors, or None if the down factor does not read the inputs of `base`."""
        fan_in = torch.Size(shapes[self.down][1:]).numel()
        if base.blocks != self.block_count or base.width != fan_in + (base.bias is not None):
            return None
        if self.reads_last_axis is not None:
            matrix = base.layout.to_matrix(torch.empty(shapes[self.base_weight], device="meta"), base.blocks)
            if self.reads_last_axis != (matrix.stride(-1) == 1):
                return None
        down = Layer(self.down, None if base.bias is None else NO_BIAS, base.blocks, base.width)
        up = Layer(self.up, None, base.blocks, shapes[self.down][0] // base.blocks)
        return down, up if base.blocks == 1 else up._replace(layout_name=_INTERLEAVED_BLOCKS.name)


class PeftAdapters(NamedTuple):
    """The adapters in a model.

    Attributes:
        methods: For each parameter of an adapter or a prompt, the name of its PEFT method.
        base_weights: For each of those that belongs to a wrapped layer, the weights that it modifies.
        loras: The adapters that add a product of two factors to their base weight, and so can be projected.
    """

    methods: dict[str, str]
    base_weights: dict[str, list[str]]
    loras: list[Adapter]


def is_peft_module(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") or hasattr(type(module), "adapter_layer_names")


def iterate_base_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules of the original model and their wrappers, each with the name that it had before wrapping."""
    yield name, module
    for attribute, child in module.named_children():
        if not is_peft_module(module):
            is_transparent = attribute == ORIGINAL_MODULE_ATTRIBUTE
            yield from iterate_base_modules(child, name if is_transparent else f"{name}.{attribute}".lstrip("."))
        elif attribute in _WRAPPED_MODULE_ATTRIBUTES:
            yield from iterate_base_modules(child, name)
        elif attribute == "modules_to_save":
            for module_copy in child.children():
                yield from iterate_base_modules(module_copy, name)


def list_peft_wrappers(model: nn.Module) -> list[Any]:
    """Returns each PEFT module that wraps a part of the original model, outermost first."""
    modules = dict.fromkeys(module for _, module in iterate_base_modules(unwrap_model(model)))
    return [module for module in modules if is_peft_module(module)]


def is_tuner_layer(wrapper: nn.Module) -> bool:
    return "base_layer" in dict(wrapper.named_children())


def get_base_weight(tuner_layer: Any) -> Tensor | None:
    """Returns the parameter that the adapters of `tuner_layer` modify."""
    base = tuner_layer.get_base_layer()
    weight = getattr(base, vars(tuner_layer).get("parameter_name", "weight"), None)
    return weight if isinstance(weight, nn.Parameter) else next(base.parameters(), None)


def _iterate_adapter_parameters(wrapper: nn.Module) -> Iterator[tuple[nn.Module, Tensor]]:
    """Yields the parameters outside the wrapped module, each with the PEFT module that identifies its method."""
    yield from ((wrapper, parameter) for parameter in wrapper.parameters(recurse=False))
    for attribute, child in wrapper.named_children():
        if attribute not in _WRAPPED_MODULE_ATTRIBUTES and attribute != "modules_to_save":
            owner = wrapper if is_tuner_layer(wrapper) else next(filter(is_peft_module, child.modules()), wrapper)
            yield from ((owner, parameter) for parameter in child.parameters())


def _get_method_name(owner: nn.Module) -> str:
    package = type(owner).__module__.removeprefix("peft.tuners.").partition(".")[0]
    variants = sorted({type(variant).__name__ for variant in vars(owner).get("lora_variant", {}).values()})
    return ", ".join([package, *variants])


def find_peft_adapters(model: nn.Module) -> PeftAdapters:
    adapters = PeftAdapters({}, {}, [])
    if not (wrappers := list_peft_wrappers(model)):
        return adapters
    tensors = get_named_tensors(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    base_ids = {
        id(parameter)
        for _, module in iterate_base_modules(unwrap_model(model))
        if not is_peft_module(module)
        for parameter in module.parameters(recurse=False)
    }
    for wrapper in wrappers:
        base_weight = names.get(id(get_base_weight(wrapper))) if is_tuner_layer(wrapper) else None
        for owner, parameter in _iterate_adapter_parameters(wrapper):
            if id(parameter) not in base_ids:
                adapters.methods[names[id(parameter)]] = _get_method_name(owner)
                if base_weight is not None:
                    adapters.base_weights.setdefault(names[id(parameter)], []).append(base_weight)
        if base_weight is not None:
            adapters.loras.extend(_iterate_loras(wrapper, base_weight, names))
    # A factor that shares its memory with another layer's adapter, as with `ensure_weight_tying`, changes both layers.
    use_counts = Counter(tensors[name].data_ptr() for name, weights in adapters.base_weights.items() for _ in weights)
    return adapters._replace(
        loras=[lora for lora in adapters.loras if all(use_counts[tensors[name].data_ptr()] == 1 for name in lora[:2])]
    )


def _iterate_loras(layer: Any, base_weight: str, names: Mapping[int, str]) -> Iterator[Adapter]:
    attributes = vars(layer)
    if "lora_variant" not in attributes or hasattr(layer, "lora_E"):  # AdaLoRA has a third factor
        return
    reads_last_axis = None
    if "parameter_name" in attributes:
        reads_last_axis = layer.get_param().dim() == 2 or attributes.get("_did_swap_in_out_features", False)
    for key, down in layer.lora_A.items():
        variant = layer.lora_variant.get(key)
        if variant is None or type(variant).__name__ in _LINEAR_VARIANTS:
            factors = names[id(down.weight)], names[id(layer.lora_B[key].weight)]
            scale, block_count = float(layer.scaling[key]), attributes.get("num_experts", 1)
            yield Adapter(*factors, base_weight, scale, block_count, reads_last_axis)
