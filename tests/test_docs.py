"""The docs match the result files, and their examples run."""

import inspect
import pkgutil
import re

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import avalanche_sparsegpm
from avalanche_sparsegpm import benchmarks, huggingface
from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.methods.registry import get_revision
from avalanche_sparsegpm.study.results.metrics import compute_final_accuracy
from avalanche_sparsegpm.study.results.rows import read_rows
from experiments import docs, iris
from experiments.record import RESULTS
from experiments.retention import load_ten_split_validation_scores

PAGES = pytest.mark.parametrize("page", docs.list_pages(), ids=lambda page: page.name)


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@PAGES
def test_tables_match_result_files_and_link_targets_exist(page):
    text = page.read_text(encoding="utf-8")
    assert text == docs.regenerate_tables(text), "run python -m experiments.docs"
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def save_tiny_language_model(directory, chat_template=None):
    """`from_pretrained` prefers a local directory with the model's name to the hub."""
    tokenizer = Tokenizer(WordLevel({"?": 0, "def": 1, "return": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="?", chat_template=chat_template).save_pretrained(
        directory
    )
    config = GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in docs.list_pages() if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_language_model(tmp_path / "distilbert" / "distilgpt2")
    chat_template = "{% for message in messages %}def {{ message.content }} return {% endfor %}"
    save_tiny_language_model(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct", chat_template)
    exec("\n".join(find_code_blocks(page, "python")), {})


def test_example_study_is_valid(tmp_path):
    (tmp_path / "study.yaml").write_text(find_code_blocks(docs.ROOT / "docs" / "studies.md", "yaml")[0])
    assert len(load_study(str(tmp_path / "study.yaml"), {}).rows) == 3


def test_api_page_lists_every_public_name():
    listed = (docs.ROOT / "docs" / "api.md").read_text(encoding="utf-8").split()
    names = [name for name in avalanche_sparsegpm.__all__ if name != "benchmarks"]
    names += [f"huggingface.{name}" for name in huggingface.__all__]
    names += [f"benchmarks.{name}" for name in benchmarks.__all__]
    assert [name for name in names if f"avalanche_sparsegpm.{name}" not in listed] == []


def test_api_docstrings_document_every_parameter():
    page = (docs.ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for path, members in re.findall(r"::: (\S+)\n(?: +options: {.*members: \[(.*)]})?", page):
        public_object = pkgutil.resolve_name(path)
        for documented_object in [
            public_object,
            *(getattr(public_object, member) for member in members.replace(",", " ").split()),
        ]:
            text = inspect.getdoc(documented_object)
            assert text, documented_object
            if (
                callable(documented_object)
                and documented_object is not avalanche_sparsegpm.ProjectionNotice
                and " as for `" not in text
            ):
                documented_names = re.findall(r"^    \*?(\w+): ", text, re.MULTILINE)
                assert set(inspect.signature(documented_object).parameters) <= {"self", *documented_names}, (
                    documented_object
                )


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(docs.STUDIES.glob("*.yaml")), ids=lambda path: path.stem)
def test_results_match_shipped_studies_and_best_validation_settings(path):
    study, rows = load_study(str(path), {}), read_rows(RESULTS / path.stem)
    methods = {method.title: method for method in study.rows}
    assert rows, "a study that is shipped must have results"
    for row in rows:
        method, recorded = methods[row.label], row.runs[0].run.get_description()
        expected = study.create_run(method, 0).model_dump(mode="json")
        trial_results = [result for trial in docs.read_trials(path.stem, row) for result in trial.finished]
        if method.grid or trial_results:
            best = max(compute_final_accuracy(result.accuracy) for result in trial_results)
            assert recorded["settings"] in [
                t.run.settings for t in trial_results if compute_final_accuracy(t.accuracy) == best
            ]
        else:
            assert recorded["settings"] == expected["settings"]
        for key in ("benchmark", "benchmark_options", "model", "model_options", "method", "validation", "scored_on"):
            assert recorded[key] == expected[key]
        assert row.runs[0].run.revision == get_revision(row.runs[0].run.parts), "the method has changed: rerun the row"


def test_ten_split_study_has_the_best_validation_rate():
    scores, study = load_ten_split_validation_scores(), load_study(str(docs.STUDIES / "split-cifar100.yaml"), {})
    (method,) = (method for method in study.rows if method.title == "Retention")
    assert min(scores) < study.create_run(method, 0).settings["lr"] == max(scores, key=scores.get) < max(scores)


def test_iris_experiment_meets_sparsity_budgets():
    plain, structured = (iris.train_classifier(budget, seed=0, step_count=200) for budget in iris.BUDGETS.values())
    assert sum(int(parameter.count_nonzero()) for parameter in plain.model.parameters()) == 5
    assert structured.zero_columns == 2
    assert structured.accuracy > 85
