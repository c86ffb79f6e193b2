"""A tiny configuration of each model family, with tasks whose inputs do not span its layers."""

import torch
import torch.nn.functional as F
import transformers as hf

from tests.helpers import compute_relative_error

WIDTH, VOCABULARY_SIZE = 48, 60
_TEXT = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": 1, "eos_token_id": 2}
_BLOCK = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def make_tokens(task):
    return torch.arange(6).view(2, 3) + 3 + 6 * task


def _make_text_batch(task):
    return {"input_ids": make_tokens(task)}


def _make_image_batch_factory(channels, size):
    return lambda task: {"pixel_values": torch.randn(2, channels, size, size, generator=torch.manual_seed(task))}


FAMILIES = {
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=WIDTH, n_layer=1, n_head=2, n_positions=16, **_TEXT)),
        _make_text_batch,
    ),
    "bert": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**_BLOCK, **_TEXT, initializer_range=0.1)),
        _make_text_batch,
    ),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_BLOCK, **_TEXT, initializer_range=0.1)), _make_text_batch),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=VOCABULARY_SIZE, d_model=WIDTH, d_kv=24, d_ff=64, num_layers=1, num_heads=2)
        ),
        lambda task: _make_text_batch(task) | {"decoder_input_ids": make_tokens(task + 4)},
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**_BLOCK, image_size=8, patch_size=4, initializer_range=0.1)),
        _make_image_batch_factory(3, 8),
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=24, hidden_sizes=[32], depths=[1], layer_type="basic")
        ),
        _make_image_batch_factory(3, 4),
    ),
    "convnext": (
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(num_stages=1, hidden_sizes=[24], depths=[1], layer_scale_init_value=1.0)
        ),
        _make_image_batch_factory(3, 4),
    ),
}


def build_family_model(family):
    torch.manual_seed(0)
    return FAMILIES[family][0]().eval()


def make_batch(family, task):
    return FAMILIES[family][1](task)


@torch.no_grad()
def compute_logits(model, inputs):
    return model.eval()(**inputs).logits.float()


def compute_loss(output):
    """Computes the cross-entropy against labels that cycle through the classes by row."""
    rows = output.flatten(0, -2).float()
    return F.cross_entropy(rows, torch.arange(len(rows)) % rows.shape[1])


def train_protected(model, memory, inputs, step_count=20, learning_rate=3e-3):
    """Trains inside `memory.protecting`, and returns final loss / initial loss."""
    initial_loss = compute_loss(compute_logits(model, inputs))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], learning_rate)
    with memory.protecting(model, optimizer):
        for _ in range(step_count):
            optimizer.zero_grad()
            compute_loss(model.train()(**inputs).logits).backward()
            optimizer.step()
    return float(compute_loss(compute_logits(model, inputs)) / initial_loss)


def measure_logit_drift(model, inputs, reference_logits):
    """Returns the relative error of the centred logits, since softmax is shift-invariant."""
    logits = compute_logits(model, inputs)
    return compute_relative_error(
        logits - logits.mean(-1, keepdim=True), reference_logits - reference_logits.mean(-1, keepdim=True)
    )
