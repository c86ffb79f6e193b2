"""Samples from a language model, as a proxy for its training distribution."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ..argument_validation import validate_integer
from ..core.tracing.batches import show_progress
from ..core.tracing.forward_pass import enter_inspection_mode
from ..core.tracing.model_inspection import get_model_device

_GENERATION_BATCH_SIZE = 32


@contextmanager
def seed_devices(model: nn.Module, seed: int) -> Iterator[None]:
    """Seeds the generators of the CPU and of the model's devices, and restores them on exit.

    `torch.manual_seed` would also seed every other device, including those that are not initialized yet.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for device in {parameter.device for parameter in model.parameters()}:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


@contextmanager
def replace_generation_config(model: nn.Module, config: GenerationConfig) -> Iterator[None]:
    """Temporarily replaces the model's own settings, from which `generate` fills every option that is not set."""
    with ExitStack() as stack:
        for module in model.modules():
            if "generation_config" in vars(module):
                stack.callback(setattr, module, "generation_config", module.generation_config)
                vars(module)["generation_config"] = config
        yield


def own_samples(
    model: Any, samples: int = 128, length: int = 64, *, batch_size: int = 8, seed: int = 0
) -> list[dict[str, Tensor]]:
    """Text sampled from a causal language model, as batches for `ProjectionMemory.update`.

    Args:
        model: A model with `generate`. Its `generation_config` is ignored. The model and the random state of every
            device are left unchanged.
        samples: The number of sequences to generate, each from the model's start token.
        length: The number of tokens in each sequence.
        batch_size: The number of sequences in each batch.
        seed: The same seed gives the same text.

    Returns:
        Batches that hold `input_ids` on the CPU.

    Raises:
        ValueError: The model is not a causal language model, or its config defines no start token.
    """
    samples, length, batch_size = (
        validate_integer("samples", samples),
        validate_integer("length", length, 2),
        validate_integer("batch_size", batch_size),
    )
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        raise ValueError(
            f"{type(model).__name__} is not a causal language model, so it cannot generate samples. "
            "Pass a sample of the data to protect to memory.update."
        )
    config = model.config.get_text_config()
    candidates = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    start_token = next((token for token in candidates if isinstance(token, int) and token < config.vocab_size), None)
    if start_token is None:
        raise ValueError("The model's config defines no valid start token. Set model.config.bos_token_id.")
    if length > (getattr(config, "max_position_embeddings", None) or length):
        raise ValueError(f"length is {length}, but max_position_embeddings is {config.max_position_embeddings}.")
    # Sample the untruncated distribution. Suppressing the end token gives a fixed length, which avoids padding.
    generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        min_new_tokens=length - 1,
        max_new_tokens=length - 1,
        eos_token_id=getattr(config, "eos_token_id", None),
        pad_token_id=start_token,
    )
    prompts = torch.full((samples, 1), start_token, device=get_model_device(model))
    with enter_inspection_mode(model), seed_devices(model, seed), replace_generation_config(model, generation_config):
        sequences = [
            model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=generation_config
            ).cpu()
            for ids in show_progress(prompts.split(_GENERATION_BATCH_SIZE), "Sampling")
        ]
    return [{"input_ids": ids} for ids in torch.cat(sequences).split(batch_size)]
