"""The one error that users see without a traceback, and others put into words."""

import errno
import importlib.util
import os
import traceback

_EXTRAS = ("ctranslate2", "openvino", "faster-whisper", "onnx-asr", "sherpa-onnx", "openvino-genai")


class CannotCheckError(Exception):
    """The gate could not run. The message names the file, the place and the remedy."""


class LanguageError(CannotCheckError):
    """A model cannot be told a case's language."""


class TooLongError(CannotCheckError):
    """An input is longer than the model has positions for."""


class CandidateError(Exception):
    """A candidate failed, and the message says all that there is to say."""


class ShapeError(CandidateError):
    """Tensors cannot be compared or loaded, as their shapes differ."""


def require_installed(extra: str) -> None:
    """Each of the package's extras for a runtime has the name of the library that it installs."""
    if extra in _EXTRAS and not importlib.util.find_spec(extra.replace("-", "_")):
        raise not_installed(extra)


def not_installed(extra: str, why: str = "is not installed") -> CannotCheckError:
    return CannotCheckError(
        f"{extra} {why}. Run `pip install {extra}`, or `pip install '.[{extra}]'` in a clone of equivalence-harness."
    )


def explain(error: Exception) -> str:
    """Whatever stopped the gate, as a message. Even a fault of ours must not read as a verdict."""
    if isinstance(error, CannotCheckError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if os.environ.get("EQUIV_DEBUG"):
        return "".join(traceback.format_exception(error))
    return f"unexpected {type(error).__name__}: {error}. Run again with EQUIV_DEBUG=1 to see where."


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:600]}" if text else type(error).__name__


def require_resources(error: BaseException) -> None:
    """Raises if the machine ran out of memory or disk, which says nothing of a model."""
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        raise CannotCheckError("the disk is full. Free some space, or set EQUIV_CACHE elsewhere.") from None
    # By name, as torch's own class cannot be imported here.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        raise CannotCheckError("the machine ran out of memory. Run again with fewer --workers.") from None
