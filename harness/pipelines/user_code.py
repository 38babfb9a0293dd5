"""Finds the functions that a suite names."""

import importlib
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

from harness.errors import CannotCheckError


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
            f"{target}: {error}{last_line_of_the_user(error, root)}. Put it in {root}, or install it."
        ) from None
    function: Callable[..., Any] | None = reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), module
    )
    if not callable(function):
        raise CannotCheckError(f"{target}: {module_name} has no function {name!r}")
    return function


def last_line_of_the_user(error: BaseException, root: Path) -> str:
    """To follow a message. Empty if the error passed through no file of the project."""
    libraries = [Path(sys.prefix), Path(__file__).parents[1]]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_relative_to(root) and not any(map(file.is_relative_to, libraries)):
            return f" ({file.relative_to(root).as_posix()}:{frame.lineno})"
    return ""
