"""Merging, LoRA-FA, copies of modules, expert weights and quantized weights under a memory."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_lorafa_optimizer
from torch import nn

from avalanche_sparsegpm import Combined, Hard, Kronecker, ProjectionMemory, ProjectionNotice, Ridge, describe
from avalanche_sparsegpm.core.constraints import adapter_constraints
from tests.helpers import compute_relative_error

from .families import build_family_model, compute_logits, compute_loss, make_batch, measure_logit_drift, train_protected
from .peft_methods.configurations import LORA_OPTIONS, build_model

OLD, NEW, LAST = (make_batch("llama", task) for task in range(3))


def add_lora(model, **options):
    return get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": "all-linear"} | options))


def build_protected_lora(rule=None, family="llama", **options):
    model, memory = build_model(family), ProjectionMemory(rule or Hard(1))
    memory.update(model, [OLD])
    return add_lora(model, **options), memory


def create_optimizer(model):
    return torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-2)


def run_steps(model, optimizer, step_count=3):
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(model.train()(**NEW).logits).backward()
        optimizer.step()


@contextmanager
def merge_temporarily(model):
    model.merge_adapter()
    yield
    model.unmerge_adapter()


@pytest.mark.parametrize("rule", [Hard(1), Kronecker(100)], ids=["hard", "kronecker"])
@pytest.mark.parametrize("is_inner_model", [False, True], ids=["forward", "as_in_generate"])
def test_merging_for_evaluation_changes_no_bit(rule, is_inner_model):
    def train(is_merged):
        model, memory = build_protected_lora(rule)
        with memory.protecting(model, optimizer := create_optimizer(model)):
            run_steps(model, optimizer)
            with torch.no_grad(), merge_temporarily(model) if is_merged else torch.no_grad():
                logits = (model.eval().get_base_model() if is_inner_model else model.eval())(**NEW).logits
            run_steps(model, optimizer)
        return logits, nn.utils.parameters_to_vector(model.parameters())

    (logits, weights), (expected_logits, expected_weights) = train(True), train(False)
    assert compute_relative_error(logits, expected_logits) < 1e-4
    assert torch.equal(weights, expected_weights)


def test_copy_made_inside_context_merges_only_itself():
    model, memory = build_protected_lora()
    with memory.protecting(model, optimizer := create_optimizer(model)):
        run_steps(model, optimizer)
        logits, merged = compute_logits(model, NEW), copy.deepcopy(model).merge_and_unload()
        assert measure_logit_drift(merged, NEW, logits) < 1e-4
        assert any("lora_A" in name for name, _ in model.named_parameters())
    assert "merge_adapter" not in vars(model.base_model)


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
@pytest.mark.parametrize("rule", [Hard(1), Combined(Kronecker(100), Hard(1))], ids=["hard", "combined"])
def test_merge_at_end_of_context_is_kept(rule, method):
    model, memory = build_protected_lora(rule)
    old_logits = compute_logits(model, OLD)
    with memory.protecting(model, optimizer := create_optimizer(model)):
        run_steps(model, optimizer)
        new_logits = compute_logits(model, NEW)
        getattr(model, method)()
    assert measure_logit_drift(model, NEW, new_logits) < 1e-4
    memory.update(model, [NEW])
    if method == "merge_adapter":
        model.unmerge_adapter()
    else:
        model = add_lora(model.base_model.model)
    assert train_protected(model, memory, LAST, 3, 1e-2) < 0.99
    assert max(measure_logit_drift(model, NEW, new_logits), measure_logit_drift(model, OLD, old_logits)) < 1e-4


def test_training_with_merged_adapter_is_rejected_until_unmerged():
    model, memory = add_lora(build_model(), init_lora_weights=False), ProjectionMemory(Hard(1))
    memory.update(model, [OLD])
    old_logits, new_logits = compute_logits(model, OLD), compute_logits(model, NEW)
    model.merge_adapter()
    with memory.protecting(model, optimizer := create_optimizer(model)):
        with pytest.raises(ValueError, match=r"unmerge_adapter\(\)"):
            run_steps(model, optimizer)
        assert measure_logit_drift(model, NEW, new_logits) < 1e-4
        model.unmerge_adapter()
        run_steps(model, optimizer)
    assert measure_logit_drift(model, OLD, old_logits) < 1e-4


@pytest.mark.parametrize(
    ("rule", "max_drift"), [(Hard(1), 1e-4), (Ridge(300), 0.1), (Kronecker(1e3), 0.2)], ids=["hard", "ridge", "ekfac"]
)
def test_lora_fa_learns_and_preserves_outputs(rule, max_drift):
    model, memory = build_protected_lora(rule)
    optimizer, old_logits = create_lorafa_optimizer(model, r=4, lora_alpha=16, lr=1e-2), compute_logits(model, OLD)
    initial_loss = compute_loss(compute_logits(model, NEW))
    with warnings.catch_warnings(action="error", category=ProjectionNotice), memory.protecting(model, optimizer):
        run_steps(model, optimizer, 10)
    assert compute_loss(compute_logits(model, NEW)) < 0.9 * initial_loss
    assert measure_logit_drift(model, OLD, old_logits) < max_drift


def test_lora_fa_on_adapter_of_protected_task_warns():
    model, memory = build_protected_lora(init_lora_weights=False)
    with pytest.warns(ProjectionNotice, match="LoRA-FA.*lora_B"):
        memory.begin(model, create_lorafa_optimizer(model, r=4, lora_alpha=16, lr=1e-2))
    memory.end()


@pytest.mark.parametrize("is_wrapped_first", [False, True])
@pytest.mark.parametrize("family", ["llama", "tied"])
def test_copy_of_head_learns_and_holds_for_each_adapter_and_after_merging(family, is_wrapped_first):
    model, memory = build_model(family), ProjectionMemory(Hard(1))
    options, old_logits = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, compute_logits(model, OLD)
    memory.update(model := add_lora(model, **options) if is_wrapped_first else model, [OLD])
    model = model if is_wrapped_first else add_lora(model, **options)
    for name in ("default", "second"):
        if name != "default":
            model.add_adapter(name, LoraConfig(r=4, **options))
            model.set_adapter(name)
        initial = model.lm_head.weight.detach().clone()
        assert train_protected(model, memory, NEW, 5, 1e-2) < 0.8
        assert (model.lm_head.weight != initial).any(1).all()
        assert measure_logit_drift(model, OLD, old_logits) < 1e-4
    memory.update(model, [NEW])
    model, new_logits = model.merge_and_unload().requires_grad_(), compute_logits(model, NEW)
    memory.load_state_dict(memory.state_dict(), model)
    assert train_protected(model, memory, LAST, 5, 1e-2) < 0.8
    assert max(measure_logit_drift(model, NEW, new_logits), measure_logit_drift(model, OLD, old_logits)) < 1e-4


def test_head_untied_by_user_stays_protected():
    model, memory = build_model("tied"), ProjectionMemory(Hard(1))
    memory.update(model, [OLD])
    model.lm_head.weight, old_logits = nn.Parameter(model.lm_head.weight.detach().clone()), compute_logits(model, OLD)
    assert train_protected(model, memory, NEW, 5, 1e-2) < 0.8
    assert measure_logit_drift(model, OLD, old_logits) < 1e-4


@pytest.mark.parametrize("free", [(), "classifier"])
def test_head_replaced_before_wrapping_is_free(free):
    model, memory = build_family_model("bert"), ProjectionMemory(Hard(1), free=free)
    memory.update(model, [OLD])
    model.classifier = nn.Linear(model.classifier.in_features, 3)
    model = add_lora(model, target_modules=["query"], task_type="SEQ_CLS")
    assert train_protected(model, memory, OLD, 20, 5e-2) < 0.5
    memory.update(model, [OLD])
    memory.load_state_dict(memory.state_dict(), model)


@pytest.mark.slow
@pytest.mark.parametrize("is_wrapped_first", [False, True])
@pytest.mark.parametrize(
    ("rule", "max_drift_ratio"),
    [(Hard(1), 1e-3), (Kronecker(1e4), 0.3), (Combined(Kronecker(1), Hard(1)), 1e-3)],
    ids=["hard", "kronecker", "combined"],
)
def test_lora_on_expert_weights_learns_and_holds(rule, max_drift_ratio, is_wrapped_first):
    def measure_drift(is_protected):
        model, memory, wrap = build_model("mixtral"), ProjectionMemory(rule), LORA_OPTIONS["target_parameters"].wrap
        model, old_logits = wrap(model) if is_wrapped_first else model, compute_logits(model, OLD)
        weights = nn.utils.parameters_to_vector(model.parameters())
        if is_protected:
            memory.update(model, [OLD])
        assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), weights)
        model = model if is_wrapped_first else wrap(model)
        assert train_protected(model, memory, NEW, 10, 1e-2) < 0.9
        return measure_logit_drift(model, OLD, old_logits)

    assert measure_drift(True) < max_drift_ratio * measure_drift(False)


def test_base_weight_unfrozen_inside_context_is_named():
    model, memory = build_protected_lora()
    with memory.protecting(model, optimizer := create_optimizer(model)):
        run_steps(model, optimizer, 1)
        model.lm_head.requires_grad_()
        with pytest.warns(ProjectionNotice, match=r"requires_grad=False.*lm_head"):
            run_steps(model, optimizer, 1)


def test_lora_on_torch_attention_holds():
    torch.manual_seed(0)
    model = add_lora(
        nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)),
        target_modules=["self_attn", "linear1"],
    )
    (old, new), memory = torch.randn(2, 1, 4, 16), ProjectionMemory(Hard(1))
    with pytest.warns(ProjectionNotice, match=r"self_attn\.lora_A"):
        memory.update(model, [old])
    expected_old, expected_new = model(old).detach(), model(new).detach()
    with memory.protecting(model, optimizer := create_optimizer(model)):
        for _ in range(3):
            optimizer.zero_grad()
            model(new)[..., 0].sum().backward()
            optimizer.step()
    assert compute_relative_error(model(old), expected_old) < 1e-4 < compute_relative_error(model(new), expected_new)


def test_probe_detects_change_outside_parameters():
    model, memory = build_protected_lora(init_lora_weights=False)
    with (
        pytest.raises(RuntimeError, match=r"q_proj.*protected subspace"),
        memory.protecting(model, create_optimizer(model)),
    ):
        model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(2)


@pytest.mark.parametrize("family", ["llama", "bias"])
def test_probe_detects_fault_that_no_constraint_reports(family, monkeypatch):
    monkeypatch.setattr(adapter_constraints, "_compute_up_step_scale", lambda *_: 1.0)
    model, memory = build_protected_lora(family=family, init_lora_weights=False, target_modules=["v_proj"])
    with pytest.raises(RuntimeError, match=r"v_proj.*protected subspace"):
        train_protected(model, memory, NEW, 2)


@pytest.mark.parametrize("family", ["llama", "bias"])
def test_probe_tolerates_bfloat16_rounding_and_disabled_adapters(family):
    model, memory = build_model(family).bfloat16(), ProjectionMemory(Hard(1))
    memory.update(model, [OLD])
    model = add_lora(model, modules_to_save=["lm_head"]).bfloat16()
    assert train_protected(model, memory, NEW, 10, 1e-2) < 0.8
    memory.update(model, [NEW])
    with memory.protecting(model, create_optimizer(model)):
        model.disable_adapter_layers()


def load_quantized_model(directory, **options):
    pytest.importorskip("bitsandbytes")
    build_model().save_pretrained(directory)
    config = hf.BitsAndBytesConfig(**options or {"load_in_4bit": True})
    return hf.LlamaForCausalLM.from_pretrained(directory, device_map="cpu", quantization_config=config)


@torch.enable_grad()
def compute_training_logits(model, inputs):
    """In eval mode, bitsandbytes may repack its weights for inference."""
    return model.train()(**inputs).logits.detach()


@pytest.mark.slow
@pytest.mark.parametrize("is_wrapped_first", [False, True])
@pytest.mark.parametrize(("rule", "max_drift"), [(Hard(1), 1e-4), (Kronecker(1e4), 0.1)], ids=["hard", "kronecker"])
def test_qlora_learns_and_holds(rule, max_drift, is_wrapped_first, tmp_path):
    model, memory = load_quantized_model(tmp_path), ProjectionMemory(rule)
    memory.update(model := add_lora(model) if is_wrapped_first else model, [OLD])
    model = model if is_wrapped_first else add_lora(model)
    memory.load_state_dict(memory.state_dict(), model)
    old_logits, new_logits = compute_training_logits(model, OLD), compute_training_logits(model, NEW)
    with memory.protecting(model, optimizer := create_optimizer(model)):
        run_steps(model, optimizer, 5)
        with merge_temporarily(model):
            pass
        run_steps(model, optimizer, 5)
    assert compute_loss(compute_training_logits(model, NEW)) < 0.8 * compute_loss(new_logits)
    assert compute_relative_error(compute_training_logits(model, OLD), old_logits) < max_drift


def test_describe_counts_logical_size_of_quantized_weights(tmp_path):
    totals = describe(add_lora(load_quantized_model(tmp_path)).train(), OLD).totals
    assert totals == describe(add_lora(build_model()), OLD).totals
