from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from avalanche_sparsegpm.huggingface import own_samples
from avalanche_sparsegpm.huggingface.sampling import seed_devices

from .families import build_family_model

SETTINGS = {
    "temperature": 0.1,
    "top_p": 0.1,
    "epsilon_cutoff": 0.05,
    "num_beams": 2,
    "num_return_sequences": 2,
    "bad_words_ids": [[token] for token in range(30)],
    "begin_suppress_tokens": list(range(50)),
    "eos_token_id": list(range(20)),
    "return_dict_in_generate": True,
    "stop_strings": ["end"],
}


def sample_tokens(model):
    return own_samples(model, 8, 6)[0]["input_ids"]


@pytest.mark.parametrize("lora", [False, True])
def test_samples_do_not_depend_on_generation_config(lora):
    model = build_family_model("llama")
    expected, config = sample_tokens(model), model.generation_config
    vars(config).update(SETTINGS)
    wrapped = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if lora else model
    assert torch.equal(sample_tokens(wrapped), expected)
    assert wrapped.generation_config is model.generation_config is config


def test_sampling_does_not_seed_unused_devices():
    model = build_family_model("llama")
    with mock.patch("torch.cuda.manual_seed_all") as seed_cuda, mock.patch("torch.mps.manual_seed") as seed_mps:
        sample_tokens(model)
    assert seed_cuda.call_count == seed_mps.call_count == 0


def test_each_model_device_is_seeded_and_restored_after_error():
    """CPU generators stand in for those of two GPUs."""
    generators = {torch.device("cuda", index): torch.Generator().manual_seed(index) for index in range(2)}
    model = mock.Mock(parameters=lambda: [mock.Mock(device=device) for device in generators])
    backend = mock.Mock(
        get_rng_state=lambda device: generators[device].get_state(),
        set_rng_state=lambda state, device: generators[device].set_state(state),
    )
    seeds, cpu_state = [], torch.get_rng_state()

    def record_seeds_and_fail():
        with seed_devices(model, 7):
            seeds.extend(generator.initial_seed() for generator in (torch.default_generator, *generators.values()))
            raise KeyboardInterrupt

    with (
        mock.patch("torch.get_device_module", return_value=backend),
        mock.patch("torch.Generator", return_value=torch.Generator()),
        pytest.raises(KeyboardInterrupt),
    ):
        record_seeds_and_fail()
    assert seeds == [7, 7, 7]
    assert [generator.initial_seed() for generator in generators.values()] == [0, 1]
    assert torch.equal(torch.get_rng_state(), cpu_state)
