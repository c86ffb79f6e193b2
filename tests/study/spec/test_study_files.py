import pytest

from avalanche_sparsegpm.study.config import load_study

VALID_STUDY = """benchmark: permuted-mnist
lr: 0.001
batch_size: 32
methods:
  - gpm+k
  - {method: ewc, ewc_lambda: 100, label: Größe}
"""


def load_runs(tmp_path, content, **overrides):
    path = tmp_path / "study.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    study = load_study(str(path), overrides)
    return [(row.title, study.create_run(row, 0)) for row in study.rows]


@pytest.mark.parametrize(
    "content",
    [
        VALID_STUDY.encode("utf-8-sig"),
        VALID_STUDY.encode("utf-16"),
        VALID_STUDY.replace("\n", "\r\n"),
        "---\n\n" + VALID_STUDY.replace("\n", "  \n\n"),
        VALID_STUDY.replace("0.001", "1e-3").replace("100", "1E2"),
        VALID_STUDY.replace("32", "'32'").replace("batch_size", "Batch-Size"),
        VALID_STUDY.replace("gpm+k", "K + GPM").replace("permuted-mnist", "Permuted_MNIST"),
    ],
)
def test_accepts_encoding_and_format_variants(content, tmp_path):
    assert load_runs(tmp_path, content) == load_runs(tmp_path, VALID_STUDY)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_STUDY + "lr: 1", "Line 7: the key 'lr' is given twice"),
        (VALID_STUDY + "LR: 1", "given twice"),
        (VALID_STUDY.replace("0.001", "0,001"), "lr: .*'0,001'"),
        (VALID_STUDY.replace("0.001", "yes"), "not true or false"),
        (
            VALID_STUDY.replace("ewc_lambda", "ewc_lamda"),
            "entry 2: Unknown key 'ewc_lamda'. Did you mean 'ewc_lambda'",
        ),
        (VALID_STUDY.replace("ewc_lambda", "k"), "'ewc' does not use k"),
        (VALID_STUDY.replace("ewc_lambda: 100", "grid: {ewc_lambda: [1, -1]}"), "ewc_lambda: .*not -1"),
        (VALID_STUDY + "k: 3\nfraction: 0.5", "either k or fraction"),
        (VALID_STUDY.replace("  - gpm", "\t- gpm"), "Not valid YAML"),
        (VALID_STUDY.replace("lr: ", "lr:\xa0"), "non-breaking space"),
        (VALID_STUDY.encode("cp1252"), "Not valid YAML"),
        ("", "starting with 'benchmark:'"),
        ("seeds: 2", "benchmark: Field required"),
    ],
)
def test_reports_invalid_study_files(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_runs(tmp_path, content)


def test_precedence_is_flags_then_method_then_study_then_preset(tmp_path):
    content = "benchmark: permuted-mnist\nepochs: 2\nmethods: [k, {method: gpm+k, epochs: 3, fraction: 0.5}]"
    inherited, overridden = (run.settings for _, run in load_runs(tmp_path, content))
    assert (inherited["epochs"], inherited["k"], inherited["fraction"]) == (2, 32, None)
    assert (overridden["epochs"], overridden["k"], overridden["fraction"]) == (3, None, 0.5)
    ((_, flagged),) = load_runs(tmp_path, content, epochs=4, methods="k+gpm")
    assert (flagged.settings["epochs"], flagged.settings["fraction"]) == (4, 0.5)


@pytest.mark.parametrize(
    ("line", "key", "expected"),
    [
        *((f"label: {text}", "label", text) for text in ("no", "007", "1.50", "12:30", "2e5", "2024-01-01")),
        ("batch_size: 0100", "batch_size", 100),
        ("lr: 5e-2", "lr", 0.05),
        ("free: 0", "free", ["0"]),
        ("k_at: [1.10, 3]", "k_at", ["1.10", "3"]),
    ],
)
def test_scalars_are_parsed_by_field_type(line, key, expected, tmp_path):
    (tmp_path / "study.yaml").write_text(f"benchmark: swiss-roll\nmethods:\n- method: gpm+k\n  {line}")
    assert getattr(load_study(str(tmp_path / "study.yaml"), {}).rows[0], key) == expected


def test_supports_yaml_aliases_and_merge_keys(tmp_path):
    content = "benchmark: swiss-roll\nmethods:\n- &first {method: gpm, lr: 0.3}\n- {<<: *first, method: sgp}"
    assert [(title, run.settings["lr"]) for title, run in load_runs(tmp_path, content)] == [("gpm", 0.3), ("sgp", 0.3)]


EXPONENTIAL_ALIASES = "lr: [&n0 [1, 1], " + ", ".join(f"&n{i + 1} [*n{i}, *n{i}]" for i in range(60)) + "]"
OVERSIZED_GRID = ", ".join(f"{name}: {list(range(1, 200))}" for name in ("lr", "epochs", "batch_size"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        pytest.param(EXPONENTIAL_ALIASES, "more than 100,000 values", id="aliases"),
        ("lr: &loop [*loop]", "more than 100,000 values"),
        pytest.param("lr: " + "[" * 40 + "]" * 40, "nested 32 deep", id="depth"),
        pytest.param("#" * 300_000, "256,000 bytes", id="length"),
        pytest.param(f"methods: [{{method: naive, grid: {{{OVERSIZED_GRID}}}}}]", "1,000,000 points", id="grid"),
        *((f"{key}: 1000001", "less than or equal to") for key in ("seeds", "experiences", "epochs", "budget")),
    ],
)
def test_rejects_oversized_studies(line, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_runs(tmp_path, f"benchmark: swiss-roll\n{line}")


def test_split_cifar_defaults_to_published_protocol_per_method(tmp_path):
    def resolve_settings(**overrides):
        runs = load_runs(tmp_path, "benchmark: split-cifar100\nmethods: gpm+k, sgp, ridge", **overrides)
        return [(run.settings["samples"], run.settings["lr"]) for _, run in runs]

    assert resolve_settings() == [(125, 0.01), (125, 0.05), (2000, 0.01)]
    assert resolve_settings(samples=7, lr=1) == [(7, 1)] * 3
