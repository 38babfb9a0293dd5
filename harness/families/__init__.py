"""All that is particular to one architecture, in a module named after its `model_type`."""

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import CannotCheckError
from harness.files import read_json
from harness.model_files import ADAPTER_CONFIG, trained_files
from harness.specs import Settings

if TYPE_CHECKING:
    from harness.families.kinds.family import Family

_FALLBACK = "unknown"
_STREAMS = "reads a new frame of audio with each token that it writes, and such decoding is not supported"
_STREAMING_TRANSDUCER = "is a streaming transducer, and of transducers only Parakeet's are supported"
_REFUSED = {
    "dia": "turns text into speech, and only models that write text are checked",
    "vibevoice": "turns text into speech, and only models that write text are checked",
    "pop2piano": "turns music into MIDI notes, and only models that write text are checked",
    "kyutai_speech_to_text": _STREAMS,
    "voxtral_realtime": _STREAMS,
    "nemotron_asr_streaming": _STREAMING_TRANSDUCER,
    "nemotron3_5_asr": _STREAMING_TRANSDUCER,
}


def supported() -> list[str]:
    modules = pkgutil.iter_modules(__path__)
    return [module.name for module in modules if not module.ispkg and module.name != _FALLBACK]


def _config(model: Path, adapter: Path | None) -> dict[str, Any]:
    config = read_json((adapter if adapter and (adapter / "config.json").exists() else model) / "config.json")
    if why := _REFUSED.get(str(config.get("model_type"))):
        raise CannotCheckError(f"model: the architecture {config['model_type']!r} {why}.")
    return config


def _module_name(model: Path, adapter: Path | None) -> str:
    config = _config(model, adapter)
    # An adapter may have put a CTC head on a model that was only pretrained.
    trained_as = (read_json(adapter / ADAPTER_CONFIG).get("auto_mapping") or {}) if adapter else {}
    classes = [*(config.get("architectures") or ()), trained_as.get("base_model_class", "")]
    model_type = str(config.get("model_type"))
    if any(name.endswith("ForCTC") for name in classes):
        return model_type if model_type.endswith("_ctc") and model_type in supported() else "ctc"
    return model_type if model_type in supported() else _FALLBACK


def has_graphs(model: Path, adapter: Path | None) -> bool:
    """Whether we can split this checkpoint into graphs. Imports no torch."""
    return _module_name(model, adapter) != _FALLBACK


def has_language_weights(model: Path, adapter: Path | None) -> bool:
    """Whether each language has weights and an alphabet of its own, as in MMS."""
    if not _config(model, adapter).get("adapter_attn_dim"):
        return False
    vocabulary = (trained_files(model, adapter).tokenizer or model) / "vocab.json"
    return vocabulary.exists() and any(isinstance(entry, dict) for entry in read_json(vocabulary).values())


def open_family(model: Path, settings: Settings, adapter: Path | None = None) -> "Family":
    module = importlib.import_module(f"{__name__}.{_module_name(model, adapter)}")
    family: Family = module.FAMILY(model, settings, adapter)
    return family
