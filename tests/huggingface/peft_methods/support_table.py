"""Regenerates the PEFT tables in docs/support.md: python -m tests.huggingface.peft_methods.support_table"""

import re
import warnings

import torch

from avalanche_sparsegpm import Hard, ProjectionMemory, ProjectionNotice
from tests.helpers import ROOT, compute_relative_error

from ..families import compute_logits, train_protected
from .configurations import CONFIGURATIONS, LORA_OPTIONS, METHODS, build_model, make_inputs

SUPPORT_PAGE = ROOT / "docs" / "support.md"
_TABLE_PATTERN = re.compile(r"(?<=<!-- peft -->\n).*?(?=<!-- end -->)", re.DOTALL)


def compute_verdict(name, is_wrapped_first):
    """Trains a second task under `Hard(1)`, asserts the invariant, and returns what happened to the adapter."""
    configuration, memory = CONFIGURATIONS[name], ProjectionMemory(Hard(1))
    model, old_inputs = build_model(configuration.family), make_inputs(configuration, 0)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        if not is_wrapped_first:
            memory.update(model, [{"input_ids": old_inputs["input_ids"]}])
        model = configuration.wrap(model)
        expected_logits = compute_logits(model, old_inputs)
        initial = {key: p.detach().clone() for key, p in model.named_parameters() if p.requires_grad}
        if is_wrapped_first:
            memory.update(model, [old_inputs])
        try:
            loss_ratio = train_protected(model, memory, make_inputs(configuration, 1), 3, learning_rate=1e-2)
        except ValueError as error:
            if name not in str(error):
                raise
            return "refused"
    assert compute_relative_error(compute_logits(model, old_inputs), expected_logits) < 1e-4
    parameters, treatment = dict(model.named_parameters()), memory.treatment(model)
    changed = {key for key, values in initial.items() if not torch.equal(parameters[key], values)}
    assert {treatment[key] for key in changed} <= {"projected"}
    frozen = [key for key in initial if treatment[key] == "frozen"]
    messages = [str(record.message) for record in records if record.category is ProjectionNotice]
    assert bool(frozen) == any(key in message for key in frozen for message in messages)
    if not changed:
        assert frozen
        return "frozen"
    assert loss_ratio < 0.999
    return "holds, partly frozen" if frozen else "holds"


def compute_verdicts(name):
    return compute_verdict(name, is_wrapped_first=False), compute_verdict(name, is_wrapped_first=True)


def _format_name(name):
    return re.sub(r"^(\S+)", r"`\1`", name)


def read_published_verdicts():
    """Returns the verdicts in docs/support.md, keyed by the name of the configuration."""
    lines = _TABLE_PATTERN.search(SUPPORT_PAGE.read_text(encoding="utf-8"))[0].splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| `")]
    return {name.replace("`", ""): tuple(cells) for names, *cells in rows for name in names.split(", ")}


def _format_table(title, names):
    names_by_verdicts = {}
    for name in sorted(names):
        names_by_verdicts.setdefault(compute_verdicts(name), []).append(_format_name(name))
    groups = sorted(names_by_verdicts.items(), key=lambda item: [(not v.startswith("holds"), v) for v in item[0]])
    rows = [[title, "Wrapped after `update`", "Wrapped before `update`"], [":---"] * 3]
    rows += [[", ".join(group), *verdicts] for verdicts, group in groups]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main():
    tables = f"\n{_format_table('Method', METHODS)}\n{_format_table('Option of `LoraConfig`', LORA_OPTIONS)}\n"
    page = _TABLE_PATTERN.sub(tables, SUPPORT_PAGE.read_text(encoding="utf-8"), count=1)
    SUPPORT_PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
