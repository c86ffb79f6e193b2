"""Regenerates the strategy table in docs/support.md: python -m tests.plugins.compatibility.support_table"""

import re

from tabulate import tabulate

from tests.helpers import ROOT

from .avalanche_classes import list_exported_classes
from .invariants import INVARIANTS, compute_verdict

SUPPORT_PAGE = ROOT / "docs" / "support.md"
_TABLE_PATTERN = re.compile(r"(?<=<!-- strategies -->\n).*?(?=<!-- end -->)", re.DOTALL)


def compute_verdicts(name):
    return tuple(compute_verdict(name, column) for column in INVARIANTS)


def read_published_verdicts():
    """Returns the verdicts in docs/support.md, keyed by strategy or plugin name."""
    lines = _TABLE_PATTERN.search(SUPPORT_PAGE.read_text(encoding="utf-8"))[0].strip().splitlines()[2:]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {name: tuple(cells) for names, *cells in rows for name in re.findall(r"`(\w+)`", names)}


def main():
    names_by_verdicts = {}
    for name in list_exported_classes():
        names_by_verdicts.setdefault(compute_verdicts(name), []).append(f"`{name}`")
    rows = [[", ".join(names), *cells] for cells, names in sorted(names_by_verdicts.items())]
    table = re.sub(
        r"  +|(?<=---)-+", lambda match: " " * (match[0][0] == " "), tabulate(rows, ["Beside", *INVARIANTS], "pipe")
    )
    SUPPORT_PAGE.write_text(
        _TABLE_PATTERN.sub(f"\n{table}\n\n", SUPPORT_PAGE.read_text(encoding="utf-8")), encoding="utf-8"
    )


if __name__ == "__main__":
    main()
