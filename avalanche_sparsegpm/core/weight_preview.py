"""Shows protected weights to code that reads the model, without changing the training weights.

Between two proximal steps, and after an edit outside a step, the parameters hold weights that the constraints have
yet to process. Processing them for a read would make training depend on when, and on which rank, the model is read.
A read therefore gets a *preview*: the processed weights in a `WeightOverlay`, installed only during the read.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from .precision import get_working_dtype
from .weight_overlay import WeightOverlay


class PreviewSource(Protocol):
    """`StepCoordinator` implements and documents the members."""

    def list_constrained_parameters(self) -> list[Tensor]: ...
    def write_preview(self, *, flush: bool, reproject: bool) -> None: ...
    def apply_edit(self, write_weights: Callable[[], None]) -> None: ...


def compute_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Returns the norm of each tensor, with one host synchronization."""
    norms = [torch.linalg.vector_norm(tensor.detach(), dtype=get_working_dtype(tensor)) for tensor in tensors]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).nan_to_num(-1).tolist() if norms else []


class WeightPreview:
    """Caches the preview between training iterations, and isolates `load_state_dict` from the training weights.

    A load writes to an overlay. If the previous weights are loaded back before training continues, as after an
    evaluation of averaged weights, the overlay is dropped. Otherwise it replaces the training weights.
    """

    def __init__(self, source: PreviewSource) -> None:
        self._source = source
        self._preview: WeightOverlay | None = None
        self._loaded: WeightOverlay | None = None
        self._cache_key: tuple[Any, ...] = ()
        self._reader: object = None  # identifies the outermost read in progress

    @property
    def is_installed(self) -> bool:
        """Whether the parameters currently hold a preview or loaded weights, instead of the training weights."""
        return self._reader is not None or self._loaded is not None

    def _create_overlay(self, *, reproject: bool = False) -> WeightOverlay:
        overlay = WeightOverlay(self._source.list_constrained_parameters())
        with overlay.redirect_writes():
            self._source.write_preview(flush=self._loaded is None, reproject=reproject)
        return overlay

    def _update_preview(self, reproject: bool) -> WeightOverlay:
        parameters = self._source.list_constrained_parameters()
        # A write to `.data`, as in a swap with averaged weights, increments no version counter.
        cache_key = (reproject, list(map(id, parameters)), compute_norms(parameters))
        if self._preview is None or (cache_key != self._cache_key and not self._preview.is_edited()):
            self._preview = None  # frees its memory first
            preview = self._create_overlay(reproject=reproject)
            preview.drop_unchanged_copies()
            preview.record_checksums()
            self._preview, self._cache_key = preview, cache_key
        return self._preview

    def begin_read(self, reader: object, *, reproject: bool = False) -> None:
        """Installs the preview until `end_read(reader)`. Inside another read, it does nothing."""
        if self._reader is None:
            self._update_preview(reproject).set_installed(True)
            self._reader = reader

    def end_read(self, reader: object) -> None:
        if reader is self._reader and self._preview is not None:
            self._preview.set_installed(False)
            self._reader = None

    @contextmanager
    def install_preview(self, *, reproject: bool = False) -> Iterator[None]:
        self.begin_read(reader := object(), reproject=reproject)
        try:
            yield
        finally:
            self.end_read(reader)

    def begin_load(self) -> None:
        if self._reader is not None:  # the load is an edit of the installed preview
            return
        self._discard_preview()
        if self._loaded is None:
            loaded = self._create_overlay()
            loaded.record_checksums()
            loaded.set_installed(True)
            self._loaded = loaded

    def end_load(self) -> None:
        if self._reader is None:
            self.restore_training_weights(keep_loaded=True)

    def restore_training_weights(self, *, keep_loaded: bool = False) -> None:
        """Ends every read, and applies the edits of the overlays to the training weights.

        Args:
            keep_loaded: Loaded weights that differ from the training weights stay in their overlay.
        """
        self._discard_preview()
        if self._loaded is None:
            return
        is_edited = self._loaded.is_edited()
        if not (is_edited and keep_loaded):
            loaded, self._loaded = self._loaded, None
            loaded.set_installed(False)
            if is_edited:
                self._source.apply_edit(lambda: _write_copies(loaded))

    def _discard_preview(self) -> None:
        if self._preview is None:
            return
        preview, self._preview, self._reader = self._preview, None, None
        preview.set_installed(False)
        if not preview.is_edited():  # the tensors of a `state_dict` share its storage
            return
        if self._loaded is None:
            self._source.apply_edit(lambda: _write_copies(preview))
        else:
            _write_copies(preview)

    def export_training_weights(self) -> dict[Tensor, tuple[Tensor, list[int]]]:
        """For each parameter whose preview differs: its training values, and the checksum of the preview."""
        if self._reader is None and self._loaded is not None:
            self.restore_training_weights()
        preview = self._update_preview(False) if self._reader is None else self._preview
        assert preview is not None
        return {
            parameter: (preview.get_original(parameter), checksum) for parameter, checksum in preview.checksums.items()
        }


def _write_copies(overlay: WeightOverlay) -> None:
    for parameter, values in overlay.hidden_values.items():
        parameter.data.copy_(values)
