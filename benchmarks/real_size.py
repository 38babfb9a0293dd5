"""Granite Speech 3.3 2b at its true dimensions, with random weights, through all four pipelines.

usage: python -m benchmarks.real_size FOLDER [--device cuda]      (FOLDER needs 40 GB)
"""

import argparse
import multiprocessing
import shutil
from pathlib import Path

from benchmarks.process import EQUIV, expect, measure
from devkit.projects import CLIPS, MODELS, read_rows, write_rows, write_suite

MINIATURE = MODELS / "granite-mini"
TEXT = {
    "vocab_size": 49160,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_multiplier": 1 / 64,
}
ENCODER = {
    "num_layers": 16,
    "hidden_dim": 1024,
    "num_heads": 8,
    "dim_head": 128,
    "output_dim": 256,
    "conv_kernel_size": 15,
    "feedforward_mult": 4,
    "conv_expansion_factor": 2,
}
PROJECTOR = {
    "hidden_size": 1024,
    "encoder_hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 2,
}


def build(folder: Path) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import GraniteSpeechConfig, GraniteSpeechForConditionalGeneration

    from harness.files import read_json

    table = read_json(MINIATURE / "config.json")
    for part, sizes in (("text_config", TEXT), ("encoder_config", ENCODER), ("projector_config", PROJECTOR)):
        table[part] = {
            key: value for key, value in table[part].items() if key not in ("head_dim", "layer_types")
        } | sizes
    torch.manual_seed(0)
    model = GraniteSpeechForConditionalGeneration(GraniteSpeechConfig(**table))
    model.save_pretrained(folder, max_shard_size="2GB")
    print(f"{model.num_parameters() / 1e9:.3f} B parameters")
    adapted = get_peft_model(model, LoraConfig(r=64, lora_alpha=32, target_modules=r".*language_model.*\.[qv]_proj"))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    adapted.save_pretrained(folder)
    for file in MINIATURE.iterdir():
        if file.suffix != ".safetensors" and file.name not in ("config.json", "adapter_config.json"):
            shutil.copy(file, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    if not (folder / "model" / "tokenizer.json").exists():
        # In a process of its own, so that its memory is free again for the gate.
        builder = multiprocessing.get_context("spawn").Process(target=build, args=(folder / "model",))
        builder.start()
        builder.join()
    clips = write_rows(folder / "clips.jsonl", read_rows(CLIPS / "manifest.jsonl")[:2])
    write_suite(folder, model="model", clips=clips, generate={"max_new_tokens": 8}, device=arguments.device)
    run = expect(0, measure([*EQUIV, "--update", "--no-cache"], folder, folder / "cache", watch_memory=True))
    weights = sum(file.stat().st_size for file in (folder / "model").glob("*.safetensors"))
    print(run.output)
    print(f"{run.seconds:.0f} s, with {weights / 1e9:.1f} GB of weights")
    print(f"peak memory {run.peak_bytes / 1e9:.1f} GB, {run.peak_bytes / weights:.2f} times the weights")


if __name__ == "__main__":
    main()
