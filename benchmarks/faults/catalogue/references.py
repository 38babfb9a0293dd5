"""References that are unsound, so that agreeing with them proves nothing."""

from benchmarks.faults import edits
from benchmarks.faults.subjects import GRANITE, MOONSHINE, QWEN
from benchmarks.faults.trial import Bench, Kind

fault = Kind("unsound reference")


@fault(GRANITE, "reference", says="files lack 1")
def base_weight_missing(bench: Bench) -> None:
    with edits.tensors_of(bench.model / "model.safetensors") as tensors:
        del tensors[next(name for name in tensors if name.endswith("projector.linear.weight"))]


@fault(GRANITE, "reference", says="there is none")
def adapter_absent(bench: Bench) -> None:
    for file in bench.model.glob("adapter_*"):
        file.unlink()


@fault(GRANITE, "reference", says="not loaded")
def adapter_keys_do_not_match(bench: Bench) -> None:
    with edits.tensors_of(bench.model / "adapter_model.safetensors") as tensors:
        for name in list(tensors):
            tensors[name.replace("layers", "blocks")] = tensors.pop(name)


@fault(GRANITE, "reference", says="does not change")
def adapter_of_zeros(bench: Bench) -> None:
    with edits.tensors_of(bench.model / "adapter_model.safetensors") as tensors:
        tensors |= {name: 0 * tensor for name, tensor in tensors.items() if "lora_B" in name}


@fault(MOONSHINE, "reference", says="does not depend")
def dead_encoder(bench: Bench) -> None:
    with edits.tensors_of(bench.model / "model.safetensors") as tensors:
        tensors["model.encoder.conv1.weight"].zero_()


@fault(GRANITE, "reference", says="lacks 1")
def adapter_cut_short(bench: Bench) -> None:
    with edits.tensors_of(bench.model / "adapter_model.safetensors") as tensors:
        tensors.popitem()


@fault(QWEN, "reference", says="not repeatable")
def dither_left_on(bench: Bench) -> None:
    edits.set_extractor(bench.model, dither=0.01)
