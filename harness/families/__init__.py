"""All that is particular to one architecture, in a module named after its `model_type`."""

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from harness.files import read_json
from harness.specs import Settings

if TYPE_CHECKING:
    from harness.families.kinds.family import Family

_FALLBACK = "unknown"


def supported() -> list[str]:
    modules = pkgutil.iter_modules(__path__)
    return [module.name for module in modules if not module.ispkg and module.name != _FALLBACK]


def _module_name(folder: Path) -> str:
    config = read_json(folder / "config.json")
    if any(name.endswith("ForCTC") for name in config.get("architectures") or ()):
        return "ctc"
    model_type = str(config.get("model_type"))
    return model_type if model_type in supported() else _FALLBACK


def has_graphs(folder: Path) -> bool:
    """Whether we can split this checkpoint into graphs. Imports no torch."""
    return _module_name(folder) != _FALLBACK


def open_family(folder: Path, settings: Settings) -> "Family":
    module = importlib.import_module(f"{__name__}.{_module_name(folder)}")
    family: Family = module.FAMILY(folder, settings)
    return family
