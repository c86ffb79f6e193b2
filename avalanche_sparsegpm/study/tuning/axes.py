"""The search axes of a method: the settings that tuning varies, and their step sizes."""

from dataclasses import dataclass
from typing import Any

from ..methods.registry import PARTS, SearchSpec
from ..spec.method import OPTION_PREFIX, Method
from ..spec.settings import Settings
from ..spec.study import Study

_LR_SEARCH = SearchSpec("lr", 2)
_OPTION_RATIO = 3
_MIN_DISTANCE_FROM_ONE = 1e-4


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _convert_to_odds(fraction: float) -> float:
    return fraction / max(1 - fraction, _MIN_DISTANCE_FROM_ONE)


def _convert_to_rounded_fraction(odds: float) -> float:
    """Rounds the distance from the nearer of 0 and 1 to two significant digits, as in 0.983 and 0.042."""
    fraction = odds / (1 + odds)
    return float(f"{fraction:.2g}") if fraction < 0.5 else round(1 - float(f"{1 - fraction:.2g}"), 12)


@dataclass
class Axis:
    """The ordered values of one setting.

    Attributes:
        search: How to extrapolate beyond `values`, or None to disable extrapolation.
    """

    name: str
    values: list[Any]
    search: SearchSpec | None = None

    def _extrapolate_value(self, end: Any, inner: Any, direction: int, search: SearchSpec) -> Any:
        """Extrapolates one step beyond `end`, with the ratio of the step from `inner` to `end`."""
        if end <= 0:
            return None
        scale = _convert_to_odds if search.is_fraction else float
        ratio = scale(end) / scale(inner) if inner is not None and inner > 0 else search.ratio**direction
        if search.is_fraction:
            return _convert_to_rounded_fraction(scale(end) * ratio)
        if all(isinstance(value, int) for value in self.values) and (
            end >= 2 or not self.name.startswith(OPTION_PREFIX)
        ):
            return max(1, round(end * ratio))
        return float(f"{end * ratio:.3g}")

    def find_neighbour(self, value: Any, direction: int) -> list[Any]:
        """Returns the value next to `value` in `direction` (-1 or 1) as a one-element list, or [] if there is none."""
        index = self.values.index(value)
        if 0 <= index + direction < len(self.values):
            return [self.values[index + direction]]
        if self.search is None:
            return []
        inner = self.values[index - direction] if len(self.values) > 1 else None
        new = self._extrapolate_value(value, inner, direction, self.search)
        if new is None or (new - value) * direction <= 0:
            return []
        self.values.insert(0 if direction < 0 else len(self.values), new)
        return [new]


def _find_main_setting(method: Method, settings: dict[str, Any]) -> tuple[SearchSpec, Any] | None:
    """Returns the first positive number in `method.options`, or else the first in a part's `search_specs`."""
    for name, value in method.options.items():
        if is_number(value) and value > 0:
            return SearchSpec(OPTION_PREFIX + name, _OPTION_RATIO), value
    for search in (search for part in method.parts if part in PARTS for search in PARTS[part].search_specs):
        value = settings.get(search.name)
        if value == 0:  # a multiplicative step cannot leave zero
            value = getattr(Settings(), search.name)
        if is_number(value):
            return search, value
    return None


def _build_grid_axis(name: str, values: list[Any]) -> Axis:
    if not all(map(is_number, values)):
        return Axis(name, list(values))
    # Do not extrapolate epochs or memory sizes: that would give this method more resources than the others.
    searches = {search.name: search for part in PARTS.values() for search in part.search_specs} | {"lr": _LR_SEARCH}
    search = SearchSpec(name, _OPTION_RATIO) if name.startswith(OPTION_PREFIX) else searches.get(name)
    return Axis(name, sorted(values), search if len(values) > 1 else None)


def build_axes(study: Study, method: Method) -> list[Axis]:
    """Returns the grid's axes, or else the main setting's axis, plus an `lr` axis unless the grid has one."""
    settings = study.resolve_settings(method)
    axes = [_build_grid_axis(name, values) for name, values in (method.grid or {}).items()]
    if set(method.grid or ()) <= {"lr"} and (main := _find_main_setting(method, settings)):
        search, value = main
        axes.append(Axis(search.name, [value], search))
    if "lr" not in (method.grid or ()):
        axes.append(Axis("lr", [settings["lr"]], _LR_SEARCH))
    return axes
