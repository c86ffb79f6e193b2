import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from avalanche_sparsegpm import Combined, Hard, Kronecker, ProjectionMemory, ProjectionNotice, Ridge, describe

from .families import build_family_model, compute_logits, make_batch, measure_logit_drift, train_protected

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Already found a `peft_config`")
TARGETS = {
    "gpt2": ["c_attn", "c_fc"],
    "bert": ["query", "value", "dense"],
    "llama": "all-linear",
    "resnet": ["convolution"],
}


def make_lora_config(family, **options):
    return LoraConfig(r=4, lora_alpha=16, target_modules=TARGETS[family], **options)


def keep_adapter(model, family, task):
    return model


def add_adapter(model, family, task):
    model.add_adapter(f"task{task}", make_lora_config(family))
    model.base_model.set_adapter(list(model.peft_config))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(f"task{task}" in name)
    return model


def merge_adapter(model, family, task):
    return get_peft_model(model.merge_and_unload(), make_lora_config(family))


def run_tasks(family, switch_adapter, rule, task_count=3):
    """Returns the maximum drift of an old task, and the maximum final / initial loss of a new task."""
    model, memory = (
        get_peft_model(build_family_model(family), make_lora_config(family)),
        ProjectionMemory(rule or Hard(1)),
    )
    reference_logits, drifts, loss_ratios = [], [], []
    for task in range(task_count):
        model = switch_adapter(model, family, task) if task else model
        loss_ratios.append(train_protected(model, memory, make_batch(family, task), learning_rate=1e-2))
        drifts += [
            measure_logit_drift(model, make_batch(family, old_task), before)
            for old_task, before in enumerate(reference_logits)
        ]
        reference_logits.append(compute_logits(model, make_batch(family, task)))
        if rule is not None:
            memory.update(model, [make_batch(family, task)])
    return max(drifts), max(loss_ratios)


@pytest.mark.slow
@pytest.mark.parametrize("switch_adapter", [keep_adapter, add_adapter, merge_adapter])
@pytest.mark.parametrize("family", TARGETS)
def test_old_outputs_are_preserved_and_each_adapter_learns(family, switch_adapter):
    drift, loss_ratio = run_tasks(family, switch_adapter, Hard(1))
    assert drift < 1e-4
    assert loss_ratio < 0.99


@pytest.mark.slow
@pytest.mark.parametrize("switch_adapter", [keep_adapter, add_adapter, merge_adapter])
@pytest.mark.parametrize(
    "rule", [Ridge(300), Kronecker(1000), Combined(Kronecker(1), Hard(1))], ids=lambda r: type(r).__name__
)
def test_soft_rules_reduce_drift_of_lora_product(rule, switch_adapter):
    drift, loss_ratio = run_tasks("llama", switch_adapter, rule, task_count=2)
    assert drift < 0.25 * run_tasks("llama", switch_adapter, None, task_count=2)[0]
    assert loss_ratio < 0.9


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_model_is_protected_before_or_after_peft_wrapping(wrapped_first):
    model, memory, old = build_family_model("bert"), ProjectionMemory(Hard(1)), make_batch("bert", 0)
    config, reference_logits = make_lora_config("bert", task_type="SEQ_CLS"), compute_logits(model, old)
    model = get_peft_model(model, config) if wrapped_first else model
    memory.update(model, [old])
    model = model if wrapped_first else get_peft_model(model, config)
    assert train_protected(model, memory, make_batch("bert", 1), learning_rate=1e-2) < 0.5
    assert measure_logit_drift(model, old, reference_logits) < 1e-4
    model = model.merge_and_unload().requires_grad_()
    assert train_protected(model, memory, make_batch("bert", 2)) < 0.9
    assert measure_logit_drift(model, old, reference_logits) < 1e-4


def test_only_adapted_layers_are_captured():
    model = get_peft_model(build_family_model("llama"), LoraConfig(r=2, target_modules=["q_proj"]))
    memory, inputs = ProjectionMemory(Hard(0.9)), make_batch("llama", 0)
    memory.update(model, [inputs])
    assert list(memory.summary()) == ["base_model.model.model.layers.0.self_attn.q_proj"]
    treatment = describe(model, inputs).treatment
    assert {name for name, mode in treatment.items() if mode == "projected"} == {n for n in treatment if "lora_" in n}
    assert "free" not in treatment.values()


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["q_proj"], use_dora=True),
        IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    ],
    ids=["dora", "ia3"],
)
def test_unsupported_adapters_are_frozen_with_warning(config):
    model, memory, old = build_family_model("llama"), ProjectionMemory(Hard(1)), make_batch("llama", 0)
    memory.update(model, [old])
    model, reference_logits = get_peft_model(model, config), compute_logits(model, old)
    with pytest.warns(ProjectionNotice, match="Frozen.*_proj"):
        train_protected(model, memory, make_batch("llama", 1), step_count=3)
    assert measure_logit_drift(model, old, reference_logits) < 1e-5


def test_adapter_on_uncaptured_layer_is_frozen_unless_capture_frozen():
    def measure_loss_ratio(**options):
        model, memory = build_family_model("llama").requires_grad_(False), ProjectionMemory(Hard(1), **options)
        memory.update(model, [old := make_batch("llama", 0)])
        model, reference_logits = get_peft_model(model, make_lora_config("llama")), compute_logits(model, old)
        loss_ratio = train_protected(model, memory, make_batch("llama", 1))
        assert measure_logit_drift(model, old, reference_logits) < 1e-4
        return loss_ratio

    assert measure_loss_ratio() == pytest.approx(1)
    assert measure_loss_ratio(capture_frozen=True) < 0.9


def test_saved_memory_protects_next_adapter(tmp_path):
    model, memory, old = (
        get_peft_model(build_family_model("gpt2"), make_lora_config("gpt2")),
        ProjectionMemory(Hard(1)),
        make_batch("gpt2", 0),
    )
    train_protected(model, memory, old, step_count=3)
    memory.update(model, [old])
    torch.save(memory.state_dict(), tmp_path / "memory.pt")
    model, memory, reference_logits = (
        merge_adapter(model, "gpt2", 1),
        ProjectionMemory(Hard(1)),
        compute_logits(model, old),
    )
    memory.load_state_dict(torch.load(tmp_path / "memory.pt", weights_only=True), model)
    assert train_protected(model, memory, make_batch("gpt2", 1), learning_rate=1e-2) < 0.99
    assert measure_logit_drift(model, old, reference_logits) < 1e-4
