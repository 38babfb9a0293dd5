"""Folders written by CTranslate2's and OpenVINO's own converters."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from ctranslate2.converters import TransformersConverter

from harness.arrays import Array
from harness.model_files import config_files
from harness.runtimes.openvino import ov  # From there, so that its telemetry is off.


def to_ctranslate2(
    model: str | Path, folder: Path, quantization: str | None = None, change: Callable[[Any], object] | None = None
) -> Path:
    """`change` is given the transformers model before it is converted."""

    class Converter(TransformersConverter):
        def load_model(self, *arguments: Any, **options: Any) -> Any:
            loaded = super().load_model(*arguments, **options).requires_grad_(False)
            if change:
                change(loaded)
            return loaded

    copied = ["tokenizer.json", "preprocessor_config.json"] if str(model).startswith("openai/whisper") else None
    Converter(str(model), copy_files=copied).convert(str(folder), quantization=quantization, force=True)
    return folder


def to_openvino(export: Path, folder: Path, as_fp16: bool = False) -> Path:
    """What `ovc` makes of an export's ONNX files, beside its configs."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in config_files(export):
        shutil.copyfile(file, folder / file.name)
    for file in export.glob("*.onnx"):
        ov.save_model(ov.convert_model(file), folder / f"{file.stem}.xml", compress_to_fp16=as_fp16)
    return folder


def change_constant(file: Path, end_of_name: str, change: Callable[[Array], Array]) -> None:
    """In an IR's .bin file, at the place that its .xml file gives."""
    layers = ElementTree.parse(file).iter("layer")
    (place,) = (
        one[0].attrib for one in layers if one.get("type") == "Const" and one.attrib["name"].endswith(end_of_name)
    )
    shape = tuple(map(int, place["shape"].split(",")))
    values = np.memmap(file.with_suffix(".bin"), f"float{place['element_type'][1:]}", "r+", int(place["offset"]), shape)
    values[:] = change(np.array(values))
    values.flush()
