"""The README's first command, with default flags, on an idle and on a busy machine."""

import subprocess
import sys
from functools import partial

from .harness import Harness, Row
from .tables import Measurement


def time_first_command(harness: Harness) -> Measurement:
    timer = partial(harness.time_study, "swiss-roll", "--experiences", harness.scale_count(50))
    return Measurement(*harness.measure_jobs(timer), [])


def time_beside_busy_process(harness: Harness) -> Measurement:
    time_alone = partial(harness.time_study, "swiss-roll", "--experiences", harness.scale_count(8))

    def time_with_load() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
            try:
                return time_alone()
            finally:
                process.kill()

    return Measurement(*harness.measure_jobs(time_alone, time_with_load))


ROWS: dict[str, Row] = {
    "commands/sparsegpm run swiss-roll": time_first_command,
    "commands/The same with 8 tasks": time_beside_busy_process,
}
