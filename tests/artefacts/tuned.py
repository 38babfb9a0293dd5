"""Fine-tunes as users make them: peft's own adapter, and peft's own merge of it."""

import copy
import shutil

import peft
import torch

from benchmarks.faults.making import base_model
from devkit.projects import MODELS

ATTENTION = ["q_proj", "v_proj"]


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ATTENTION} | options)


def tune(model, config, size=0.02):
    """Stands for training: every trainable tensor moves a little."""
    torch.manual_seed(0)
    tuned = peft.get_peft_model(base_model(MODELS / model) if isinstance(model, str) else model, config)
    with torch.no_grad():
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight += size * torch.randn_like(weight)
    return tuned.eval()


def ship(folder, name, tuned, **saving):
    """Gives the flags of a suite with that adapter and that merge."""
    tuned.save_pretrained(folder / "adapter", **saving)
    weights = shutil.ignore_patterns("*.safetensors")
    copy.deepcopy(tuned).merge_and_unload().save_pretrained(
        shutil.copytree(MODELS / name, folder / "merged", ignore=weights)
    )
    return {"model": MODELS / name, "adapter": folder / "adapter", "merged": folder / "merged", "pipelines": "merged"}
