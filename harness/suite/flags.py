"""The command line's flags for suite keys, derived from the config's model so that the two cannot drift apart."""

import argparse
import json
import tomllib
import types
from typing import Annotated, Any, Union, get_args, get_origin

from harness.errors import CannotCheckError
from harness.suite.config import FOLDER_RUNTIMES, Suite

SUITE_KEYS = {
    "model": "hub id (owner/name/subfolder@revision), folder or .onnx file of the reference",
    "clips": "manifest or folder of cases",
    "adapter": "LoRA adapter's folder or hub id",
    "merged": "check this merged checkpoint, and do not merge one",
    "onnx": "check this export, and do not export one",
    "variant": "which files of the export, such as int8",
    "precision": "fp32, fp16, bf16, int8 or int4",
    "pipelines": "comma-separated; native always runs",
    "revision": "the model's hub revision",
    "language": "for clips that give none",
    "source_language": "a translation model's or Canary's source language, for rows that give none",
    "system": "a speech LLM's system turn",
    "prompt": "a speech LLM's user turn, or a text model's prefix",
    "generate": "generation settings: 'num_beams = 4, max_new_tokens = 64'",
    "tolerance": "largest logit error, in place of the measured one",
    "allow_ties": "accept flips between tokens closer than the noise",
    "max_wer_increase": "over native's WER, at reduced precision or through a client; 0.01 is one point",
    "max_kl": "your own budget of mean KL divergence, at reduced precision",
    "client": "also run it through faster-whisper, onnx-asr, sherpa-onnx or openvino-genai",
    "runtime_options": "for the runtime, as they are: 'compute_type = \"int8\"'",
    "max_wer": "highest WER of any pipeline",
    "normaliser": "basic or whisper-english",
    "device": "cpu or cuda, for the torch pipelines",
    "providers": "ONNX Runtime's execution providers, comma-separated",
    "timeout": "seconds that one case, the merge or the export may take",
    "trust_remote_code": "run code that comes with the model",
    "sample_rate": "of an .onnx model",
} | {runtime: f"check this {runtime} folder" for runtime in FOLDER_RUNTIMES}
_EXAMPLES = {"generate": "num_beams = 4, max_new_tokens = 64", "runtime_options": 'compute_type = "int8"'}
"""The keys that are tables."""


def _plain_type(annotation: Any) -> Any:
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def add_suite_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("one suite from flags")
    for key, description in SUITE_KEYS.items():
        kind = str if key in FOLDER_RUNTIMES else _plain_type(Suite.model_fields[key].annotation)
        flag = f"--{key.replace('_', '-')}"
        if kind is bool:
            group.add_argument(flag, action="store_true", default=None, help=description)
        else:
            group.add_argument(flag, type=kind if kind in (int, float) else str, help=description)


def suite_table(arguments: argparse.Namespace) -> dict[str, Any]:
    table = {key: value for key in SUITE_KEYS if (value := getattr(arguments, key)) is not None}
    return table | {key: _settings(key, table[key]) for key in _EXAMPLES if key in table}


def _settings(key: str, text: str) -> object:
    """A TOML inline table with or without its braces, or a JSON object."""
    inner = text.strip().removeprefix("{").removesuffix("}")
    try:
        return json.loads(text) if inner.lstrip().startswith('"') else tomllib.loads(f"t = {{{inner}}}")["t"]
    except ValueError as error:
        raise CannotCheckError(f"--{key.replace('_', '-')}: {error}. Write it as '{_EXAMPLES[key]}'.") from None


def as_flags(arguments: argparse.Namespace) -> tuple[str, ...]:
    given = {
        f"--{key.replace('_', '-')}": value for key in SUITE_KEYS if (value := getattr(arguments, key)) is not None
    }
    return tuple(flag if value is True else f"{flag}={value}" for flag, value in given.items())
