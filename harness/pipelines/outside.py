"""A whole runtime of the user's: audio in, text out."""

import inspect
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.arrays import Source, Tensors
from harness.cases.audio import inspect_audio, wav_bytes
from harness.cases.case import Case
from harness.cases.item import Item
from harness.errors import CannotCheckError, describe
from harness.pipelines.passes import Pass
from harness.pipelines.user_code import last_line_of_the_user, user_function
from harness.specs import CandidateSpec
from harness.trace import CandidateProfile, Crash, Location, ReferenceProfile, Trace, Window

_RATE_NAMES = ("sample_rate", "sampling_rate", "rate", "sr")


def _wants_a_file(parameter: inspect.Parameter) -> bool:
    hint = str(parameter.annotation)
    is_typed_so = re.search(r"\b(str|Path)\b", hint) and "array" not in hint.lower()
    return bool(is_typed_so or re.search("path|file", parameter.name))


class Outside:
    def __init__(self, spec: CandidateSpec, profile: ReferenceProfile) -> None:
        self._spec = spec
        self._rate, self._window = profile.sample_rate, profile.window

    def profile(self, seed: Case, tensors: Tensors) -> CandidateProfile:
        return CandidateProfile(
            not_checked=["It gives only text: logits, tokens and rules were not compared, and no probe was run."]
        )

    def locate(self, item: Item, passes: list[Pass]) -> Location:
        return Location()

    def run(self, item: Item, passes: list[Pass]) -> Trace:
        # A runtime that opens the clip's own file hears all of it at once.
        window = None if self._has("{file}") else self._window
        self._check_placeholders(item.case)
        try:
            texts = [self._transcribe(item, batch[0]) for batch in item.passes(self._rate, window)]
        except CannotCheckError:
            raise
        except (Exception, SystemExit) as error:
            message = describe(error) + last_line_of_the_user(error, self._spec.root)
            return Trace(crash=Crash(message=message, stage="text"))
        return Trace(windows=[Window(text=text.strip()) for text in texts])

    def _has(self, placeholder: str) -> bool:
        return any(placeholder in part for part in self._spec.command)

    def _check_placeholders(self, case: Case) -> None:
        unfit, fit = (["{audio}", "{file}"], "{text}") if case.kind == "text" else (["{text}"], "{audio}")
        if case.offset or case.duration:
            # A manifest's duration is often just the file's own, rounded.
            whole = inspect_audio(replace(case, offset=0.0, duration=None))
            if whole - inspect_audio(case) > 0.1:
                unfit.append("{file}")
        if used := list(filter(self._has, unfit)):
            raise CannotCheckError(f"command: {used[0]} cannot stand for the input of {case.id}. Use {fit}.")

    def _transcribe(self, item: Item, source: Source) -> str:
        with tempfile.TemporaryDirectory() as folder:
            wav = Path(folder) / "clip.wav"
            if not isinstance(source, str):
                wav.write_bytes(wav_bytes(source, self._rate))
            if self._spec.python:
                with chdir(self._spec.root):
                    return self._call(source, wav, item.case.language)
            text = source if isinstance(source, str) else ""
            return self._command(
                {"audio": wav, "file": item.case.path, "text": text, "language": item.case.language or ""}
            )

    @cached_property
    def _function(self) -> Callable[..., Any]:
        assert self._spec.python
        return user_function(self._spec.python, self._spec.root)

    def _call(self, source: Source, wav: Path, language: str | None) -> str:
        parameters = list(inspect.signature(self._function).parameters.values())
        offered = dict.fromkeys(_RATE_NAMES, self._rate) | {"language": language}
        if not parameters or any(
            one.name not in offered
            and one.default is one.empty
            and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
            for one in parameters[1:]
        ):
            raise CannotCheckError(
                f"{self._spec.python}: must take the input first, and may ask for `sample_rate` and `language`"
            )
        first, *rest = parameters
        given = source if isinstance(source, str) or not _wants_a_file(first) else str(wav)
        text = self._function(
            wav if "Path" in str(first.annotation) and given is not source else given,
            # Where the case has no language, the function's own default stands.
            **{
                one.name: offered[one.name]
                for one in rest
                if one.name in offered and (offered[one.name] is not None or one.default is one.empty)
            },
        )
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
