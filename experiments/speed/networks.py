"""The networks that are timed. The pretrained ones come from the Hugging Face hub."""

import timm
import transformers
from torch import Tensor, nn


def load_resnet18() -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True)


class LogitsWrapper(nn.Module):
    """A text model as a function from tokens to logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits


def load_minilm() -> nn.Module:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return LogitsWrapper(transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=10))


def load_distilgpt2() -> nn.Module:
    return LogitsWrapper(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False))


def build_vit_base() -> nn.Module:
    return timm.create_model("vit_base_patch16_224")


def build_gpt2() -> nn.Module:
    return LogitsWrapper(transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)))
