"""Faults in merging an adapter, and in saving the result."""

import shutil

import peft
import transformers

from benchmarks.faults import making
from benchmarks.faults.subjects import GRANITE, MARIAN, MOONSHINE
from benchmarks.faults.trial import Bench, Kind

fault = Kind("LoRA merge")


@fault(GRANITE, "weights", says="scaled by 0.5")
def merge_scale_halved(bench: Bench) -> None:
    making.merge_as_if(bench, GRANITE.folder, lora_alpha=4)


@fault(GRANITE, "weights", says="scaled by 1.01")
def merge_scale_one_percent_off(bench: Bench) -> None:
    making.merge_as_if(bench, GRANITE.folder, lora_alpha=8.08)


@fault(MOONSHINE, "weights", says="scaled by 0.5")
def rslora_merged_as_lora(bench: Bench) -> None:
    adapter = making.with_adapter(bench, target_modules=["q_proj", "v_proj"], use_rslora=True)
    making.merge_as_if(bench, adapter, use_rslora=False)


@fault(GRANITE, "weights", says="not merged")
def adapter_not_merged(bench: Bench) -> None:
    making.save_merged(bench, making.base_model(GRANITE.folder))


@fault(GRANITE, "weights", says="still holds an adapter")
def adapter_left_beside_the_merge(bench: Bench) -> None:
    for file in GRANITE.folder.glob("adapter_*"):
        shutil.copy(file, bench.merged)


@fault(MARIAN, "weights", says="one matrix")
def head_merged_into_tied_embeddings(bench: Bench) -> None:
    model = making.base_model(MARIAN.folder)
    model.load_adapter(str(making.with_adapter(bench, target_modules=["lm_head"])))
    making.merge_in_place(model)
    making.save_merged(bench, model)


@fault(GRANITE, "weights", says="lacks")
def save_pretrained_renames_keys(bench: Bench) -> None:
    """What transformers writes for a model that was loaded together with its adapter."""
    _, model = making.opened(GRANITE.folder)
    making.merge_in_place(model)
    model.config.has_lora_adapter = False
    model.save_pretrained(bench.merged)


def _base_with_a_mild_adapter(bench: Bench, share: float) -> None:
    adapter = making.with_adapter(bench, size=0.005, target_modules=["q_proj", "v_proj"])
    making.merge_as_if(bench, adapter, lora_alpha=12 * share)
    bench.keys["precision"] = "int8"


@fault(MOONSHINE, "weights", says="adapter is missing")
def adapter_lost_in_declared_int8(bench: Bench) -> None:
    _base_with_a_mild_adapter(bench, 0)


@fault(MOONSHINE, "weights", says="adapter is halved")
def adapter_halved_in_declared_int8(bench: Bench) -> None:
    _base_with_a_mild_adapter(bench, 0.5)


@fault(MOONSHINE, "weights", says="adapter is doubled")
def adapter_doubled_in_declared_int8(bench: Bench) -> None:
    _base_with_a_mild_adapter(bench, 2)


@fault(MARIAN, "text", says="'<hl>'")
def token_added_in_training_is_not_shipped(bench: Bench) -> None:
    adapter = making.with_adapter(bench, target_modules=["q_proj"])
    model, tokenizer = making.base_model(MARIAN.folder), transformers.AutoTokenizer.from_pretrained(MARIAN.folder)
    tokenizer.add_tokens(["<hl>"])
    tokenizer.save_pretrained(adapter)
    model.resize_token_embeddings(len(tokenizer))
    tuned = peft.PeftModel.from_pretrained(model, adapter)
    tuned.save_pretrained(str(adapter), save_embedding_layers=True)
    making.save_merged(bench, tuned.merge_and_unload())


@fault(MOONSHINE, "features")
def preprocessor_of_the_training_run_is_not_shipped(bench: Bench) -> None:
    adapter = making.with_adapter(bench, target_modules=["q_proj"])
    transformers.AutoFeatureExtractor.from_pretrained(MOONSHINE.folder, do_normalize=True).save_pretrained(adapter)
    making.merge_as_if(bench, adapter)
