"""Decoder inputs for a Hugging Face encoder-decoder model whose batches have no labels."""

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .forward_pass import call_model
from .model_inspection import get_model_device

_DECODER_ARGUMENTS = ("labels", "decoder_input_ids", "decoder_inputs_embeds")
_MAX_NEW_TOKEN_COUNT = 64


class DecoderInputGenerator:
    """Completes a batch of encoder inputs with the model's own greedy output, so that this output is protected."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._requires_decoder_inputs: bool | None = None
        self._cache: dict[bytes, dict[str, Tensor]] = {}  # by checksum, since a loader may shuffle between passes

    @torch.no_grad()
    def complete_batch(self, batch: Any) -> Any:
        """Returns `batch`, with decoder inputs if the model cannot run without them. The model must be in eval mode."""
        if not getattr(getattr(self._model, "config", None), "is_encoder_decoder", False):
            return batch
        inputs = {getattr(self._model, "main_input_name", "input_ids"): batch} if isinstance(batch, Tensor) else batch
        if not isinstance(inputs, Mapping) or any(inputs.get(name) is not None for name in _DECODER_ARGUMENTS):
            return batch
        if self._requires_decoder_inputs is None:
            self._requires_decoder_inputs = self._fails_without_decoder_inputs(inputs)
        if not self._requires_decoder_inputs:
            return batch
        checksum = _compute_checksum(inputs)
        if checksum not in self._cache:
            self._cache[checksum] = self._generate_decoder_inputs(inputs)
        return {**inputs, **self._cache[checksum]}

    def _fails_without_decoder_inputs(self, inputs: Mapping[str, Any]) -> bool:
        """BART derives its decoder inputs from `input_ids`, and DETR has none. T5 and Whisper raise."""
        try:
            call_model(self._model, inputs)
        except ValueError as error:
            if not getattr(self._model, "can_generate", bool)():
                raise ValueError(
                    f"{type(self._model).__name__} cannot generate its decoder inputs, and fails on a batch without "
                    f"them: {error}. Add decoder_input_ids to each batch."
                ) from error
            return True
        return False

    def _generate_decoder_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        model, device = self._model, get_model_device(self._model)
        config = model.config.get_text_config(decoder=True)
        position_count = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", 0)
        sequences = model.generate(
            **{name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()},
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            max_new_tokens=min(_MAX_NEW_TOKEN_COUNT, position_count // 2 or _MAX_NEW_TOKEN_COUNT),
            return_dict_in_generate=True,  # otherwise Whisper removes the decoder prompt
        )["sequences"].cpu()
        decoder_inputs = {"decoder_input_ids": sequences[:, :-1].contiguous()}
        end_tokens = model.generation_config.eos_token_id
        if end_tokens is not None and "decoder_attention_mask" in inspect.signature(model.forward).parameters:
            is_end = torch.isin(sequences[:, :-1], torch.tensor(end_tokens))
            is_end[:, 0] = False  # some models also start with the end token
            decoder_inputs["decoder_attention_mask"] = (is_end.cumsum(1) == 0).long()
        return decoder_inputs


def _compute_checksum(inputs: Mapping[str, Any]) -> bytes:
    checksum = hashlib.sha256()
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            checksum.update(f"{name}{value.shape}".encode())
            checksum.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return checksum.digest()
