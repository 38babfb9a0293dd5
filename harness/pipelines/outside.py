"""A whole runtime of the user's: audio in, text out."""

import inspect
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.arrays import Source, Tensors
from harness.cases.audio import wav_bytes
from harness.cases.item import Item
from harness.errors import CannotCheckError
from harness.pipelines.assembly import user_function
from harness.pipelines.protocols import Pass, describe
from harness.specs import CandidateSpec
from harness.trace import CandidateProfile, Crash, Location, ReferenceProfile, Trace, Window


class Outside:
    def __init__(self, spec: CandidateSpec, profile: ReferenceProfile) -> None:
        self._spec = spec
        self._rate, self._window = profile.sample_rate, profile.window

    def profile(self, tensors: Tensors) -> CandidateProfile:
        return CandidateProfile(not_checked=["logits, tokens, rules and probes"])

    def locate(self, item: Item, passes: list[Pass]) -> Location:
        return Location()

    def run(self, item: Item, passes: list[Pass]) -> Trace:
        # A runtime that opens the clip's own file hears all of it at once.
        window = None if any("{file}" in part for part in self._spec.command) else self._window
        try:
            texts = [self._transcribe(item, batch[0]) for batch in item.passes(self._rate, window)]
        except CannotCheckError:
            raise
        except (Exception, SystemExit) as error:
            return Trace(crash=Crash(message=describe(error), stage="text"))
        return Trace(windows=[Window(text=text.strip()) for text in texts])

    def _transcribe(self, item: Item, source: Source) -> str:
        with tempfile.TemporaryDirectory() as folder:
            wav = Path(folder) / "clip.wav"
            if not isinstance(source, str):
                wav.write_bytes(wav_bytes(source, self._rate))
            if self._spec.python:
                return self._call(source, {"path": str(wav), "sample_rate": self._rate, "language": item.case.language})
            text = source if isinstance(source, str) else ""
            return self._command(
                {"audio": wav, "file": item.case.path, "text": text, "language": item.case.language or ""}
            )

    @cached_property
    def _function(self) -> Callable[..., Any]:
        assert self._spec.python
        return user_function(self._spec.python, self._spec.root)

    def _call(self, source: Source, offered: dict[str, object]) -> str:
        first, *rest = inspect.signature(self._function).parameters or [""]
        text = self._function(offered.get(first, source), **{name: offered[name] for name in rest if name in offered})
        if not isinstance(text, str):
            raise TypeError(f"{self._spec.python} returned {type(text).__name__}, not str")
        return text

    def _command(self, values: dict[str, object]) -> str:
        placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
        arguments = [placeholder.sub(lambda match: str(values[match[1]]), part) for part in self._spec.command]
        try:
            # The engine's time limit ends the worker, and with it this process.
            done = subprocess.run(arguments, cwd=self._spec.root, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError as error:
            raise CannotCheckError(f"command: cannot start {arguments[0]!r}: {error.strerror}") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
            raise ChildProcessError(f"exit status {done.returncode}: {' '.join(said)}")
        return done.stdout.decode(errors="replace")
