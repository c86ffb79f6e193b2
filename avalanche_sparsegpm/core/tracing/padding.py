"""Excludes masked padding tokens, if a perturbation test shows that nothing else depends on them.

The masks are read from the arguments of the model's modules. Once per mask, the pass is repeated with perturbed
padding tokens. A layer's rows count as padding only if its masked rows changed, and no unmasked row of any layer did.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import StackedProduct
from ..linalg.weight_fingerprint import get_projection_matrix
from .forward_pass import get_prediction_tensors
from .layer_tracer import LayerCall, LayerTracer

# Identifies rows in a pass: (weight name, or "" for the model's predictions; call number, from 1).
CallKey = tuple[str, int]


class _MaskSpec(NamedTuple):
    token_arguments: tuple[str, ...]
    zero_is_padding: bool


_MASK_SPECS = {
    "attention_mask": _MaskSpec(("input_ids", "inputs_embeds"), zero_is_padding=True),
    "decoder_attention_mask": _MaskSpec(("decoder_input_ids", "decoder_inputs_embeds"), zero_is_padding=True),
    "src_key_padding_mask": _MaskSpec(("src",), zero_is_padding=False),
    "tgt_key_padding_mask": _MaskSpec(("tgt",), zero_is_padding=False),
}


class _UnanalyzedMaskError(BaseException):
    """Aborts a pass at the first mask of a kind with padding. `BaseException` bypasses the model's handlers."""


class PaddingDetector:
    """Determines which rows of each layer input and of the predictions are padding in the current pass."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._masked_modules = {
            module: names for module in model.modules() if (names := _get_masked_module_arguments(module))
        }
        self._padding_masks: dict[str, Tensor] = {}
        self._analyzed_masks: set[str] = set()
        self._mask_by_call: dict[CallKey, tuple[str, bool]] = {}  # (mask name, whether the rows are time-major)
        self._call_counts: Counter[str] = Counter()
        self._perturbed_mask: str | None = None
        self._perturbed_ids: Tensor | None = None

    def run_pass(self, run_traced: Callable[[], Any], run_untraced: Callable[[], Any]) -> Any:
        """Returns `run_traced()`, which may call `get_next_row_mask`. `run_untraced` is that pass without recording."""
        while True:
            try:
                with self._install_hooks():
                    return run_traced()
            except _UnanalyzedMaskError as error:
                self._analyze_mask(error.args[0], run_untraced)

    def get_next_row_mask(self, name: str = "") -> Tensor | None:
        """The non-padding rows of the next call of weight `name` ("": the next prediction), or None for all rows."""
        mask, time_major = self._mask_by_call.get(self._register_call(name), (None, False))
        if mask not in self._padding_masks:
            return None
        return ~(self._padding_masks[mask].T if time_major else self._padding_masks[mask]).flatten()

    def _register_call(self, name: str) -> CallKey:
        self._call_counts[name] += 1
        return name, self._call_counts[name]

    @contextmanager
    def _install_hooks(self) -> Iterator[None]:
        self._padding_masks, self._call_counts = {}, Counter()
        with ExitStack() as hooks:
            for module, names in self._masked_modules.items():
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(self._record_masks, names), with_kwargs=True)
                )
            if self._perturbed_mask is not None:
                for module in self._model.modules():
                    if isinstance(module, nn.Embedding):
                        hooks.enter_context(module.register_forward_hook(self._perturb_embeddings))
            yield

    def _record_masks(self, names: list[str], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records the outermost mask of each kind."""
        arguments = dict(zip(names, args, strict=False)) | kwargs
        for name, (token_names, zero_is_padding) in _MASK_SPECS.items():
            mask, key = arguments.get(name), next((key for key in token_names if arguments.get(key) is not None), None)
            if name in self._padding_masks or key is None or not isinstance(mask, Tensor) or mask.dim() != 2:
                continue
            self._padding_masks[name] = padding = (mask == 0) if zero_is_padding else (mask != 0)
            if name not in self._analyzed_masks and self._perturbed_mask is None and padding.any():
                raise _UnanalyzedMaskError(name)
            if name == self._perturbed_mask and not arguments[key].is_floating_point():
                self._perturbed_ids = arguments[key]
            elif name == self._perturbed_mask:
                kwargs = kwargs | {key: _perturb_padding(arguments[key], padding)} if key in kwargs else kwargs
                args = tuple(_perturb_padding(value, padding) if value is arguments[key] else value for value in args)
        return args, kwargs

    def _perturb_embeddings(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if self._perturbed_ids is None or not args or args[0].data_ptr() != self._perturbed_ids.data_ptr():
            return output
        return _perturb_padding(output, self._padding_masks[str(self._perturbed_mask)])

    def _compute_fingerprints(self, run_untraced: Callable[[], Any], perturbed_mask: str) -> dict[CallKey, Tensor]:
        """One scalar fingerprint per row of each layer input and of each prediction."""
        fingerprints = {}

        def project_rows(rows: Tensor) -> Tensor:
            return (rows.float() @ get_projection_matrix(rows.shape[-1])[:, 0].to(rows.device)).nan_to_num()

        def record_fingerprints(layer_call: LayerCall, output: Tensor) -> Tensor:
            if isinstance(layer_call.product, StackedProduct):  # routing reorders its rows, so all are protected
                return output
            chunks = [project_rows(rows).sum(0).flatten() for rows in layer_call.product.input_rows()]
            fingerprints[self._register_call(layer_call.weight)] = torch.cat(chunks)
            return output

        self._perturbed_mask, self._perturbed_ids = perturbed_mask, None
        try:
            with (
                torch.no_grad(),
                self._install_hooks(),
                LayerTracer(self._model, record_fingerprints, traces_scales=True),
            ):
                results = get_prediction_tensors(run_untraced())
        finally:
            self._perturbed_mask = None
        return fingerprints | {
            self._register_call(""): project_rows(torch.atleast_1d(result)).flatten() for result in results
        }

    def _analyze_mask(self, mask: str, run_untraced: Callable[[], Any]) -> None:
        self._analyzed_masks.add(mask)
        before, after = self._compute_fingerprints(run_untraced, ""), self._compute_fingerprints(run_untraced, mask)
        padding, mask_by_call = self._padding_masks[mask], {}
        if before.keys() != after.keys():
            return
        for key, rows in before.items():
            if torch.equal(rows, after[key]):
                continue
            masks = {False: padding.flatten(), True: padding.T.flatten()}
            shapes_match = rows.shape == after[key].shape == (padding.numel(),)
            orders = [
                order for order, flat in masks.items() if shapes_match and torch.equal(rows[~flat], after[key][~flat])
            ]
            if not orders:
                return  # an unmasked row depends on the padding
            mask_by_call[key] = (mask, orders[0])
        self._mask_by_call |= mask_by_call


def _get_masked_module_arguments(module: nn.Module) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule) or not list(module.children()):
        return []
    names = list(inspect.signature(module.forward).parameters)
    has_mask = any(mask in names and set(spec.token_arguments) & set(names) for mask, spec in _MASK_SPECS.items())
    return names if has_mask else []


def _perturb_padding(vectors: Tensor, padding: Tensor) -> Tensor:
    """Perturbs the padding tokens in `vectors`, which has shape (samples, tokens, width) or is time-major."""
    padding = padding if vectors.shape[:-1] == padding.shape else padding.T
    if vectors.shape[:-1] != padding.shape:
        return vectors
    offset = get_projection_matrix(vectors.shape[-1])[:, 0].to(vectors)
    return vectors + padding[..., None] * offset * vectors.abs().max()
