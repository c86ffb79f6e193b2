"""The program that torchrun starts on each rank of the DDP and FSDP test of `RetentionCallback`."""

import sys
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from avalanche_sparsegpm.huggingface import RetentionCallback

from .chat_models import build_chat_trainer


def train_model(directory, batch_size, checkpoint=None, name="single", **loading_options):
    """Uses SGD, whose result depends on the scale of every gradient."""
    model, callback = AutoModelForCausalLM.from_pretrained(directory / "model", **loading_options), RetentionCallback()
    options = {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2, "save_steps": 2}
    options["save_strategy"] = "steps" if name == "ddp" else "no"
    build_chat_trainer(model, directory / name, [callback], per_device_train_batch_size=batch_size, **options).train(
        checkpoint
    )
    weights = {
        key: value.full_tensor() if isinstance(value, DTensor) else value for key, value in model.state_dict().items()
    }
    is_sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    return {"weights": weights, "report": asdict(callback.report), "is_sharded": is_sharded}


def main(directory):
    results = {"ddp": train_model(directory, 2, name="ddp")}
    results["resumed ddp"] = train_model(directory, 2, str(directory / "ddp" / "checkpoint-2"), "resumed")
    results["fsdp"] = train_model(directory, 2, name="fsdp", distributed_config=DistributedConfig(fsdp_size=2))
    torch.save(results, directory / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
