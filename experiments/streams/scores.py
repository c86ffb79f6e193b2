"""The result files of the random streams: one for each method, with a line for each draw."""

import json
from pathlib import Path

SCORE_DIRECTORY = Path(__file__).parents[1] / "results" / "streams"


def load_scores(method: str, directory: Path = SCORE_DIRECTORY) -> dict[tuple[str, int], float]:
    """Returns the scores by suite and seed."""
    path = directory / f"{method}.jsonl"
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines() if path.exists() else [])
    return {(record["suite"], record["seed"]): record["score"] for record in records}
