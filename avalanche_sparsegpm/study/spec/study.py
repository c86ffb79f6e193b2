"""A study, and the runs that it expands to."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ...argument_validation import create_unknown_name_error
from ..methods.registry import get_revision, is_user_defined
from . import limits
from .benchmark_presets import PRESETS, BenchmarkPreset, get_preset
from .field_types import Count, CountOrZero, FractionBelowOne
from .images import Images
from .method import Method, Seeds, normalize_method_entries
from .run import Run
from .settings import FIRST_EXPERIENCE_SETTINGS, OPTIONAL_SETTINGS, Settings, list_used_settings
from .table import Table

_FALLBACK_VALIDATION_FRACTION = 0.1
_MAX_SMALL_WIDTH = 1024


class Study(Settings, Images, Table):
    """A benchmark, a model and the methods to compare. Settings at this level apply to every method."""

    benchmark: str
    benchmark_options: dict[str, Any] = Field(default_factory=dict)
    experiences: Annotated[Count, Field(le=limits.MAX_EXPERIENCES)] | None = None
    validation: FractionBelowOne | None = None
    data_root: Path | None = None
    model: str | None = None
    model_options: dict[str, Any] = Field(default_factory=dict)
    methods: Annotated[list[Method], BeforeValidator(normalize_method_entries), Field(min_length=1)] | None = None
    seeds: Seeds = 1
    curve_seeds: CountOrZero | None = None
    budget: Annotated[Count, Field(le=limits.MAX_BUDGET)] | None = None
    folder: Path = Field(default_factory=Path.cwd)

    @field_validator("benchmark")
    @classmethod
    def _validate_benchmark_name(cls, name: str) -> str:
        if ":" in name:
            return name
        canonical_names = {known.lower(): known for known in PRESETS}
        folded = name.strip().lower().replace("_", "-").replace(" ", "-")
        if folded not in canonical_names:
            raise create_unknown_name_error("benchmark", name, PRESETS)
        return canonical_names[folded]

    @model_validator(mode="after")
    def _validate_model_is_set(self) -> Self:
        if self.model is None and self.preset.model is None and not all(row.model for row in self.rows):
            raise ValueError("This benchmark needs a model too, such as 'model: my_file.py:make_model'.")
        return self

    @model_validator(mode="after")
    def _validate_compare_to(self) -> Self:
        titles = [row.title for row in self.rows]
        if self.compare_to is not None and self.compare_to not in titles:
            raise create_unknown_name_error("label for compare_to:", self.compare_to, titles)
        return self

    @property
    def preset(self) -> BenchmarkPreset:
        return get_preset(self.benchmark)

    @property
    def rows(self) -> list[Method]:
        return self.methods or [Method(method=method) for method in self.preset.methods]

    @property
    def table(self) -> Table:
        return Table.from_settings(self.model_dump(exclude_unset=True))

    def resolve_settings(self, method: Method) -> dict[str, Any]:
        """An explicit setting such as `lr` also replaces the benchmark's default for the first experience."""
        explicit = self.get_explicit_settings() | method.get_explicit_settings()
        cleared: dict[str, Any] = {first: None for name, first in FIRST_EXPERIENCE_SETTINGS.items() if name in explicit}
        if explicit.get("optimizer") == "adam":
            cleared["momentum"] = 0.0  # a benchmark's default is for sgd
        merged = Settings().model_dump() | self.preset.resolve_settings(method.parts) | cleared | explicit
        return {
            name: merged[name]
            for name in list_used_settings(method.parts)
            if merged[name] is not None or name not in OPTIONAL_SETTINGS
        }

    def _resolve_model_options(self, method: Method) -> dict[str, Any]:
        if method.model:
            return dict(method.model_options)
        options = ({} if self.model else self.preset.model_options) | self.model_options | method.model_options
        if self.image_size and self.model is None and self.preset.sized_model:
            options |= {"image_size": self.image_size}
        return options

    def has_only_small_builtin_runs(self) -> bool:
        """Whether every run is a narrow `MLP`, which gains little from threads, without code of the user's."""

        def is_small_builtin(row: Method) -> bool:
            sizes = self._resolve_model_options(row).get("sizes")
            is_small = isinstance(sizes, list) and all(size in range(_MAX_SMALL_WIDTH + 1) for size in sizes)
            return is_small and not (row.model or self.model or any(map(is_user_defined, row.parts)))

        return self.preset.benchmark.startswith("avalanche_sparsegpm.") and all(map(is_small_builtin, self.rows))

    def list_unused_settings(self) -> list[str]:
        """Lists the study-level settings that no method uses."""
        used_settings = {name for row in self.rows for name in list_used_settings(row.parts)}
        return [
            name
            for name, value in self.get_explicit_settings().items()
            if name not in used_settings and value is not None
        ]

    def _get_validation_fraction(self, tuning: bool) -> float:
        """Returns one fraction for all methods, so that they train on the same data."""
        fraction = self.preset.validation if self.validation is None else self.validation
        default = self.get_explicit_settings().get("schedule", self.preset.settings.get("schedule"))
        schedules = [row.schedule if "schedule" in row.model_fields_set else default for row in self.rows]
        return fraction or (_FALLBACK_VALIDATION_FRACTION if tuning or "plateau" in schedules else 0.0)

    def create_run(self, method: Method, seed: int, *, tuning: bool = False) -> Run:
        preset, parts, settings = self.preset, method.parts, self.resolve_settings(method)
        model = method.model or self.model
        own_dropout = "rd" in parts and preset.own_dropout and model is None
        if own_dropout:
            used_settings = list_used_settings(part for part in parts if part != "rd")
            settings = {name: value for name, value in settings.items() if name in used_settings}
        return Run(
            benchmark=self.benchmark,
            benchmark_options={**preset.benchmark_options, **self.benchmark_options},
            experiences=self.experiences or preset.experiences,
            validation=self._get_validation_fraction(tuning),
            scored_on="valid" if tuning else "test",
            model=model or str(preset.model),
            model_options=self._resolve_model_options(method),
            method="+".join(parts),
            own_dropout=own_dropout,
            settings=settings,
            options=method.options,
            images={**preset.images, **self.model_dump(include=set(Images.model_fields), exclude_none=True)},
            seed=seed,
            revision=get_revision(parts),
            whole_matrix=not tuning and (self.curve_seeds is None or seed < self.curve_seeds),
            forward_transfer=not tuning and "fwt" in self.columns and "joint" not in parts,
            data_root=self.data_root and (self.folder / self.data_root.expanduser()).resolve(),
            folder=self.folder,
            stated=tuple(method.get_explicit_settings()),
        )


def check_run_count(count: int) -> None:
    if count > limits.MAX_RUNS:
        raise ValueError(
            f"A study can have {limits.MAX_RUNS:,} runs, not {count:,}. Use fewer seeds, methods or trials."
        )
