"""Shows what a long command is doing, on stderr."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 10
"""In a log file, progress is worth a line at most this often."""


class _Forward(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


@contextmanager
def showing_progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and an occasional line elsewhere."""
    from rich.console import Console
    from rich.text import Text

    console, last_line = Console(stderr=True), time.monotonic()
    with console.status("starting") as status:

        def show(message: str) -> None:
            nonlocal last_line
            status.update(Text(message))
            if not console.is_terminal and time.monotonic() - last_line > QUIET_SECONDS:
                console.print(Text(message))
                last_line = time.monotonic()

        logger, handler = logging.getLogger("npulab"), _Forward(show)
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            yield show
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
