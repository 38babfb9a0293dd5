"""The one error that users see without a traceback, and others put into words."""

import os
import traceback


class CannotCheckError(Exception):
    """The gate could not run. The message names the file, the place and the remedy."""


class ShapeError(Exception):
    """A candidate's logits cannot be compared with the reference's."""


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
