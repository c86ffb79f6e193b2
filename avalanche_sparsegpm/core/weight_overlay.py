"""Temporary replacement of the storage of parameters, and checksums that detect edits of it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .torch_internals import preserve_version_counters

_CHUNK_SIZE = 2**22  # elements; limits the temporary memory of a checksum
_HASH_MULTIPLIER = 0x2C1B3C6D


def compute_checksum(tensor: Tensor) -> list[int]:
    """Hashes the bits of `tensor` on its device. The result depends on element order, and not on the device."""
    integer_dtype = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    sums = []
    for chunk in tensor.detach().contiguous().view(-1).view(integer_dtype).split(_CHUNK_SIZE):
        hashes = torch.arange(1, 2 * len(chunk) + 1, 2, dtype=torch.int32, device=chunk.device).mul_(chunk)
        sums.append(hashes.bitwise_xor_(hashes >> 15).mul_(_HASH_MULTIPLIER).sum())
    return torch.stack(sums).tolist()


class WeightOverlay:
    """Copies of parameters that can replace their storage in constant time, invisibly to autograd and optimizers.

    Attributes:
        hidden_values: By parameter, the original while the overlay is installed, and otherwise the copy.
        checksums: By parameter, the checksum of the copy at the last `record_checksums`.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        with torch.inference_mode(False):
            self.hidden_values = {parameter: parameter.detach().clone() for parameter in dict.fromkeys(parameters)}
        self.checksums: dict[Tensor, list[int]] = {}
        self.is_installed = False

    def set_installed(self, is_installed: bool) -> None:
        if is_installed == self.is_installed:
            return
        with torch.inference_mode(False):
            for parameter, values in self.hidden_values.items():
                self.hidden_values[parameter], parameter.data = parameter.data, values.to(parameter)
        self.is_installed = is_installed
        torch.clear_autocast_cache()  # it holds casts by parameter identity

    @contextmanager
    def redirect_writes(self) -> Iterator[None]:
        """Installs the copies inside the context. Writes to them do not invalidate a pending backward pass."""
        with torch.inference_mode(False), preserve_version_counters(self.hidden_values):
            try:
                self.set_installed(True)
                yield
            finally:
                self.set_installed(False)

    def get_copy(self, parameter: Tensor) -> Tensor:
        return parameter.data if self.is_installed else self.hidden_values[parameter]

    def get_original(self, parameter: Tensor) -> Tensor:
        return self.hidden_values[parameter] if self.is_installed else parameter.data

    def drop_unchanged_copies(self) -> None:
        """Frees the copies that equal their originals. The overlay must not be installed."""
        self.hidden_values = {
            parameter: values for parameter, values in self.hidden_values.items() if not torch.equal(parameter, values)
        }

    def record_checksums(self) -> None:
        self.checksums = {parameter: compute_checksum(self.get_copy(parameter)) for parameter in self.hidden_values}

    def is_edited(self) -> bool:
        """Whether some copy has neither its recorded values nor those of its original."""
        return any(
            compute_checksum(self.get_copy(parameter)) != checksum
            and not torch.equal(self.get_copy(parameter), self.get_original(parameter))
            for parameter, checksum in self.checksums.items()
        )
