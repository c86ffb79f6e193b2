"""Each PEFT method and each option of `LoraConfig` keeps the invariant, or is frozen or rejected by name."""

import re
from dataclasses import fields

import pytest
from peft import LoraConfig, PeftConfig

from . import support_table
from .configurations import CONFIGURATIONS, LORA_OPTIONS, UNTESTED_LORA_FIELDS


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_verdicts_match_support_table(name):
    assert support_table.compute_verdicts(name) == support_table.read_published_verdicts().get(name), (
        "run python -m tests.huggingface.peft_methods.support_table"
    )


def test_support_table_lists_exactly_the_configurations():
    assert sorted(support_table.read_published_verdicts()) == sorted(CONFIGURATIONS)


def test_every_lora_field_is_tested_or_published_as_untested():
    lora_fields = {field.name for field in fields(LoraConfig)} - {field.name for field in fields(PeftConfig)}
    assert lora_fields - {re.match(r"\w+", name)[0] for name in LORA_OPTIONS} == UNTESTED_LORA_FIELDS
    page = support_table.SUPPORT_PAGE.read_text(encoding="utf-8")
    assert all(f"`{name}`" in page for name in UNTESTED_LORA_FIELDS)
