"""Times the phases of a command, and reports progress to the logger named "npulab"."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from npulab.profiling.garbage import collector_slowed

progress = logging.getLogger("npulab")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str, doing: str) -> Iterator[None]:
        progress.info(doing)
        started = time.perf_counter()
        with collector_slowed():
            yield
        self.seconds[name] += time.perf_counter() - started
