"""Shows long work: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable
from typing import Any, TextIO

from harness.wording import count

Progress = Callable[[str, int, int], None]
"""Told a phase's name, how many of its jobs are done, and how many it has."""

_SECONDS_BETWEEN_LINES = 20


class ProgressDisplay:
    def __init__(self, stream: TextIO, starts_mid_line: bool = False) -> None:
        self._mid_line = starts_mid_line
        self._stream = stream
        self._bar: Any = None
        self._last_line = 0.0

    def __call__(self, label: str, done: int, total: int) -> None:
        if self._mid_line:
            self._mid_line = False
            print(file=self._stream)
        if self._stream.isatty():
            self._draw(label, done, total)
        elif not done or (done < total and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            state = f": {done} of {total}" if done else f" ({count(total, 'job')} to run)"
            print(label + state, file=self._stream, flush=True)

    def _draw(self, label: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if not done:
            self.close()
            self._bar = tqdm(desc=label, total=total, file=self._stream, leave=False)
        self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
