"""Logits and generation of a causal language model under a `Trainer`, whether it is adapted, quantized or sharded."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from xxhash import xxh3_128

from ..core.tracing.forward_pass import enter_inspection_mode
from ..core.tracing.model_inspection import get_model_device
from .sampling import replace_generation_config, seed_devices

_PROBE_LENGTH = 16


class LanguageModel:
    """Runs `model` without dropout and in the precision of `accelerator`. Under FSDP, every method is collective."""

    def __init__(self, model: Any, accelerator: Any) -> None:
        if (
            not getattr(model, "can_generate", bool)()
            or model.config.is_encoder_decoder
            or model.main_input_name != "input_ids"
        ):
            raise ValueError(
                f"RetentionCallback needs a causal language model, and {type(model).__name__} is not one. Use "
                "ProjectionCallback(memory), after memory.update(model, batches) on a sample of the data to protect."
            )
        self.model, self._accelerator = model, accelerator
        self.config = model.config.get_text_config()
        self.context_length: int = getattr(self.config, "max_position_embeddings", None) or 2**31
        base_model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._accepts_logits_to_keep = "logits_to_keep" in inspect.signature(type(base_model).forward).parameters
        register_fsdp_forward_method(model, "generate")  # a no-op unless the model is sharded

    @contextmanager
    def enter_reference_mode(self) -> Iterator[None]:
        """Eval mode with gradients and activation checkpointing. Restores the modes and the RNG state on exit."""
        with enter_inspection_mode(self.model), torch.enable_grad():
            for module in self.model.modules():
                if getattr(module, "gradient_checkpointing", False):
                    module.training = True  # enables checkpointing, and leaves the submodules in eval mode
            yield

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        with enter_inspection_mode(self.model):
            yield
        for module in self.model.modules():
            if isinstance(module, FSDPModule):  # without a backward pass, the root's parameters stay gathered
                module.reshard()

    def compute_logits(self, token_ids: Tensor, position_count: int) -> Tensor:
        token_ids = token_ids.to(get_model_device(self.model))
        options = {"logits_to_keep": position_count} if self._accepts_logits_to_keep else {}
        with self._accelerator.autocast():
            return self.model(
                input_ids=token_ids,
                attention_mask=torch.ones_like(token_ids),
                use_cache=False,
                return_dict=True,
                **options,
            ).logits

    def generate_continuations(
        self, prompts: Sequence[Sequence[int]], max_length: int, stop_token_ids: list[int], seed: int | None
    ) -> list[list[int]]:
        """Samples the untruncated distribution, or decodes greedily if `seed` is None. Stop tokens are included."""
        rows = [torch.tensor(prompt, device=get_model_device(self.model)) for prompt in prompts]
        token_ids = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        config = GenerationConfig(
            **({"do_sample": False} if seed is None else {"do_sample": True, "top_k": 0}),
            max_new_tokens=min(max_length, self.context_length - token_ids.shape[1]),
            eos_token_id=stop_token_ids or None,
            pad_token_id=stop_token_ids[0] if stop_token_ids else 0,
            use_cache=True,
        )
        with (
            self.enter_inference_mode(),
            seed_devices(self.model, seed or 0),
            replace_generation_config(self.model, config),
            self._accelerator.autocast(),
        ):
            outputs = self.model.generate(input_ids=token_ids, attention_mask=mask, generation_config=config)
        return [
            row[: next((index + 1 for index, token in enumerate(row) if token in stop_token_ids), len(row))]
            for row in outputs[:, token_ids.shape[1] :].tolist()
        ]

    def compute_checksum(self) -> str:
        """Hashes this rank's weights and the logits of a fixed input, which cover the configuration and precision.

        LoRA factors count only through the logits, so a new adapter's random initialization leaves the hash unchanged.
        """
        probe = torch.linspace(0, self.config.vocab_size // 2, min(_PROBE_LENGTH, self.context_length)).long()
        with self.enter_inference_mode():
            logits = self.compute_logits(probe[None], 1)
        weights = [parameter.data for name, parameter in self.model.named_parameters() if "lora_" not in name]
        digest = xxh3_128()
        for tensor in [logits, *weights]:
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            if not local.is_meta:
                digest.update(local.flatten().cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()
