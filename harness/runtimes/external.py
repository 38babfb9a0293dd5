"""A whole runtime of the user's: audio in, text out."""

import importlib
import inspect
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import chdir, nullcontext
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from harness.arrays import Source
from harness.clips.audio import audio_file, inspect_audio, wav_bytes
from harness.clips.case import Case
from harness.errors import CandidateError, CannotCheckError, describe
from harness.runtimes.offers import Host
from harness.specs import ExternalSpec

_RATE_NAMES = ("sample_rate", "sampling_rate", "rate", "sr")


def _wants_a_file(parameter: inspect.Parameter) -> bool:
    hint = str(parameter.annotation)
    is_typed_so = re.search(r"\b(str|Path)\b", hint) and "array" not in hint.lower()
    return bool(is_typed_so or re.search("path|file", parameter.name))


class ExternalRuntime:
    def __init__(self, spec: ExternalSpec, host: Host) -> None:
        self._spec, self._rate = spec, host.profile.sample_rate
        self.reads_the_file = self._has("{file}")

    def transcribe(self, source: Source, case: Case) -> str:
        self._check_placeholders(case)
        try:
            with tempfile.TemporaryDirectory() as folder:
                wav = Path(folder) / "clip.wav"
                if not isinstance(source, str):
                    wav.write_bytes(wav_bytes(source, self._rate))
                if self._spec.python:
                    with chdir(self._spec.root):
                        return self._call(source, wav, case.language)
                text = source if isinstance(source, str) else ""
                with audio_file(case) if self.reads_the_file else nullcontext() as file:
                    return self._command({"audio": wav, "file": file, "text": text, "language": case.language or ""})
        except CannotCheckError:
            raise
        except (Exception, SystemExit) as error:
            raise CandidateError(describe(error) + _last_line_in_project(error, self._spec.root)) from None

    def _has(self, placeholder: str) -> bool:
        return any(placeholder in part for part in self._spec.command)

    def _check_placeholders(self, case: Case) -> None:
        unfit, fit = (["{audio}", "{file}"], "{text}") if case.kind == "text" else (["{text}"], "{audio}")
        if case.channels:
            unfit.append("{file}")
        elif case.offset or case.duration:
            # A manifest's duration is often just the file's own, rounded.
            whole = inspect_audio(replace(case, offset=0.0, duration=None))
            if whole - inspect_audio(case) > 0.1:
                unfit.append("{file}")
        if used := list(filter(self._has, unfit)):
            raise CannotCheckError(f"command: {used[0]} cannot stand for the input of {case.id}. Use {fit}.")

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
            # The time limit ends the worker, and with it this process.
            done = subprocess.run(arguments, cwd=self._spec.root, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError as error:
            raise CannotCheckError(f"command: cannot start {arguments[0]!r}: {error.strerror}") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
            raise ChildProcessError(f"exit status {done.returncode}: {' '.join(said)}")
        return done.stdout.decode(errors="replace")


def user_function(target: str, root: Path) -> Callable[..., Any]:
    """`module:function`, imported as if from the folder of the suite's file."""
    module_name, _, name = target.partition(":")
    if not (module_name and name):
        raise CannotCheckError(f"{target!r}: expected module:function")
    sys.path.insert(0, str(root))
    # Python trusts bytecode whose source has the same size and second, and the user's code must be today's.
    sys.dont_write_bytecode = True
    try:
        module: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise CannotCheckError(
            f"{target}: {error}{_last_line_in_project(error, root)}. Put it in {root}, or install it."
        ) from None
    function: Callable[..., Any] | None = reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), module
    )
    if not callable(function):
        raise CannotCheckError(f"{target}: {module_name} has no function {name!r}")
    return function


def _last_line_in_project(error: BaseException, root: Path) -> str:
    """To follow a message. Empty if the error passed through no file of the project."""
    libraries = [Path(sys.prefix), Path(__file__).parents[1]]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_relative_to(root) and not any(map(file.is_relative_to, libraries)):
            return f" ({file.relative_to(root).as_posix()}:{frame.lineno})"
    return ""


RUNTIME = ExternalRuntime
