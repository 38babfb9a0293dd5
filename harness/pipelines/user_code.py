"""Finds the functions that a suite names."""

import importlib
import sys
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
        raise CannotCheckError(f"{target}: {error}. Put the module in {root}, or install it.") from None
    function: Callable[..., Any] | None = reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), module
    )
    if not callable(function):
        raise CannotCheckError(f"{target}: {module_name} has no function {name!r}")
    return function
