"""Shows long work: a bar on a terminal, and one line for each phase in a log."""

from collections.abc import Callable
from typing import Any, TextIO

from harness.wording import printable

Progress = Callable[[str, int, int], None]
"""Takes a phase's label, the amount of work done, and the total. A phase starts with 0 done."""

# No counts: the label has the user's own, and the units of work do not match them.
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


class ProgressDisplay:
    def __init__(self, stream: TextIO, starts_mid_line: bool = False) -> None:
        self._mid_line = starts_mid_line
        self._stream = stream
        self._bar: Any = None
        self._logged: str | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        if self._mid_line:
            self._mid_line = False
            print(file=self._stream)
        if self._stream.isatty():
            self._draw(printable(label), done, total)
        elif label != self._logged:
            self._logged = label
            print(printable(label), file=self._stream, flush=True)

    def _draw(self, label: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if not done or self._bar is None:
            self.close()
            self._bar = tqdm(desc=label, total=total, file=self._stream, leave=False, bar_format=_BAR_FORMAT)
        self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
