from dataclasses import make_dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn

from avalanche_sparsegpm.core.tracing.forward_pass import enter_inspection_mode, get_prediction_tensors
from avalanche_sparsegpm.core.tracing.predictions import find_predictions


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("loss logits past_key_values hidden_states attentions", "logits*"),
        ("aux_loss router_logits logits cache_params state encoder_last_hidden_state", "logits*"),
        ("pred_boxes last_hidden_state logits loss_dict", "logits* pred_boxes"),
        ("aux_logits boxes class_logits", "class_logits* aux_logits* boxes"),
        ("start_logits end_logits", "start_logits* end_logits*"),
        ("enc_outputs_coord_logits logits", "logits* enc_outputs_coord_logits"),
        ("last_hidden_state pooler_output cross_attentions", "last_hidden_state pooler_output"),
        ("last_hidden_state encoder_last_hidden_state", "last_hidden_state"),
        ("state reward glossary", "state reward glossary"),
        ("loss hidden_states", "hidden_states"),
    ],
)
def test_predictions_exclude_by_products_and_start_with_main_logits(names, expected):
    """A star marks logits."""
    output = {name: torch.zeros(2, 3) for name in names.split()}
    name_by_id = {id(tensor): name for name, tensor in output.items()}
    assert [name_by_id[id(t)] + "*" * is_logits for t, is_logits in find_predictions(output)] == expected.split()


class Detections(NamedTuple):
    boxes: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize(
    "create_output",
    [
        Detections,
        make_dataclass("Output", ["boxes", "logits"]),
        lambda boxes, logits: {"logits": logits, "auxiliary_outputs": [{"boxes": boxes, "loss": logits}]},
        lambda boxes, logits: (logits.sum(), logits, None, logits.argmax(1), [boxes]),
    ],
    ids=["named tuple", "dataclass", "nested", "tuple with loss and labels"],
)
def test_predictions_are_found_in_any_container(create_output):
    predictions = get_prediction_tensors(create_output(torch.zeros(2, 4), torch.zeros(2, 3)))
    assert [tensor.shape for tensor in predictions] == [(2, 3), (2, 4)]


@pytest.mark.parametrize("is_initialized", [True, False])
def test_inspection_restores_every_device_without_initializing_the_accelerator(is_initialized, monkeypatch):
    states = dict.fromkeys(range(3), "original")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_initialized)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(states))
    monkeypatch.setattr(torch.cuda, "get_rng_state", states.get if is_initialized else None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, index: states.update({index: state}))
    model, expected = nn.Linear(1, 1), torch.get_rng_state()
    with enter_inspection_mode(model):
        torch.default_generator.manual_seed(1)
        states.update(dict.fromkeys(states, "seeded") if is_initialized else {})
    assert set(states.values()) == {"original"}
    assert torch.equal(torch.get_rng_state(), expected)
