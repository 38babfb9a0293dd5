"""Makes artefacts as a user would: with peft, torch's exporter and ONNX Runtime's tools."""

import shutil
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import snapshot_download
from onnxruntime.quantization import quantize_dynamic

from benchmarks.faults.subjects import WHISPER
from benchmarks.faults.trial import Bench
from devkit.projects import update_json
from harness.families import open_family
from harness.families.kinds.family import Family, Model
from harness.specs import Settings
from harness.weights.loading import load_base, load_model, save


def opened(folder: Path) -> tuple[Family, Model]:
    family = open_family(folder, Settings())
    return family, load_model(family, folder).model


def base_model(folder: Path) -> Model:
    return load_base(open_family(folder, Settings())).model


def write_adapter(model: Path, folder: Path, size: float = 0.02, **lora: Any) -> Path:
    """Every trainable tensor is moved from its start, and alpha is not r, so that no scale can hide."""
    adapted = peft.get_peft_model(base_model(model), peft.LoraConfig(r=4, lora_alpha=12, **lora))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(size * torch.randn_like(weight))
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return folder


def write_mild_adapter(folder: Path) -> Path:
    """For whisper-tiny. Its effect on the logits is about that of int8's rounding."""
    torch.manual_seed(0)
    model = Path(snapshot_download(WHISPER.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    return write_adapter(model, folder, size=0.002, target_modules=r".*decoder.*\.(q_proj|v_proj)")


def with_adapter(bench: Bench, **lora: Any) -> Path:
    """Makes the trial a suite of its own, whose reference has a new adapter."""
    adapter = write_adapter(bench.subject.folder, bench.folder / "adapter", **lora)
    bench.keys |= {"model": bench.subject.model, "adapter": str(adapter), "pipelines": ["merged"]}
    return adapter


def merge_in_place(model: Model) -> None:
    """For a model to which transformers attached an adapter, which it has no call to merge."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    model._hf_peft_config_loaded = False


def save_merged(bench: Bench, model: Model) -> None:
    (bench.merged / "model.safetensors").unlink()
    if hasattr(model.config, "has_lora_adapter"):
        model.config.has_lora_adapter = False
    save(model, bench.merged)


def merge_as_if(bench: Bench, adapter: Path, **settings: object) -> None:
    """Merges the adapter under other settings than it has."""
    misread = shutil.copytree(adapter, bench.folder / "misread")
    update_json(misread / "adapter_config.json", **settings)
    save_merged(bench, peft.PeftModel.from_pretrained(base_model(bench.subject.folder), misread).merge_and_unload())


def quantise(file: Path) -> None:
    quantize_dynamic(file, file, op_types_to_quantize=["MatMul"])
