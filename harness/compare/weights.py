"""Whether a checkpoint's tensors are base plus adapter, and if not, what happened to them."""

import numpy as np
import torch

from harness.arrays import Array, Tensors, rounded_to
from harness.compare.configs import config_changes
from harness.crashes import enter_stage
from harness.families.kinds.family import Family, to_array
from harness.runtimes.offers import HoldsWeights
from harness.specs import Precision
from harness.trace import CandidateProfile, Problem
from harness.weights.loading import Loaded, reads_missing_weights
from harness.weights.merging import MERGED, SHAPE, float_weights
from harness.weights.sketches import ROUNDING, differing_rows, sketch_of
from harness.wording import names

_RESIZED = "If the embeddings were resized for training, save that config.json beside the adapter."
_HALF = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def compare_weights(
    profile: CandidateProfile, runtime: HoldsWeights, sketches: Tensors, family: Family, precision: Precision
) -> None:
    loaded, plain = runtime.as_loaded(), runtime.as_plain_layers()
    enter_stage("weights")

    def some_logits() -> Array:
        features = family.features([np.ones(family.sample_rate, np.float32) if family.takes == "audio" else "a"])
        return family.force(plain.model, features, family.prompt(), [0]).logits

    lines = [_difference(plain, reads_missing_weights(plain, some_logits), sketches, precision)]
    if precision == "fp32" and (half := _HALF.get(loaded.model.dtype)):
        lines[:0] = [
            f"from_pretrained() loads the checkpoint as {half}, and the suite declares fp32",
            f'Save it in fp32, with "dtype": "float32" in its config.json, or declare precision = "{half}".',
        ]
    if message := "\n".join(filter(None, lines)):
        profile.differences["weights"] = Problem(code="weights-differ", message=message)
    if precision not in ROUNDING:
        profile.not_checked.append("Its weights are declared quantised, so only the size of each row was compared.")
    changes = config_changes("config.json", loaded.model.config, family.config, family.settings_of_the_adapter)
    twice = [] if plain is loaded else ["The folder still holds an adapter, which loading adds once more."]
    profile.hints |= {"weights": changes + twice, "encoder": changes, "prefill": changes}


def _difference(loaded: Loaded, reads_missing: bool, reference: Tensors, precision: Precision) -> str | None:
    """Which tensors are not base plus adapter. `reference` holds the sketches of both."""
    expected = {key.removeprefix(MERGED): value for key, value in reference.items() if key.startswith(MERGED)}
    if reads_missing and (absent := [name for name in loaded.missing if name in expected]):
        return (
            f"the checkpoint lacks {len(absent)} of the model's {len(expected)} tensors\n{names(absent)}\n"
            "Its keys were probably renamed when it was saved, as happens to a model that was loaded with an adapter: "
            "save it with save_original_format=False."
        )
    tensors = {
        name: t for name, t in float_weights(loaded.model).items() if name in expected and name not in loaded.missing
    }
    shapes = {name: reference[SHAPE + MERGED + name].tolist() for name in tensors}
    if misshapen := [
        f"{name} is {list(t.shape)}, not {shapes[name]}" for name, t in tensors.items() if list(t.shape) != shapes[name]
    ]:
        return f"the checkpoint's tensors have other shapes than the trained model's\n{names(misshapen)}\n" + _RESIZED
    sketches = {name: sketch_of(tensor.float()) for name, tensor in tensors.items()}
    wrong = {name: one for name, one in sketches.items() if len(differing_rows(one, expected[name], precision))}
    if not wrong:
        return None
    cause = (
        _shared_matrix(list(wrong), tensors, expected)
        or scaled_delta(wrong, reference, precision)
        or (_rounding([tensors[name] for name in wrong]) if precision == "fp32" else None)
        or "It comes from another base model or adapter, or was changed after the merge."
    )
    count = f"{len(wrong)} of the checkpoint's {len(sketches)} tensors {'is' if len(wrong) == 1 else 'are'}"
    return f"{count} not base plus adapter\n{names(list(wrong))}\n{cause}"


def _shared_matrix(wrong: list[str], tensors: dict[str, torch.Tensor], expected: Tensors) -> str | None:
    for name in wrong:
        for other in expected:
            is_shared = other in tensors and tensors[other].data_ptr() == tensors[name].data_ptr()
            if is_shared and not np.array_equal(expected[name], expected[other]):
                return (
                    f"{name} and {other} are one matrix in it, and must differ: "
                    "untie them before merging, and set tie_word_embeddings to false."
                )
    return None


def scaled_delta(actual: Tensors, reference: Tensors, precision: Precision, quantising: float = 0.0) -> str | None:
    """`quantising` is how far a quantiser may have moved the sketches, all told."""
    if any(reference.get(f"base/{name}", np.zeros(0)).shape != sketch.shape for name, sketch in actual.items()):
        return None
    base, merged = (np.concatenate([reference[f"{side}/{name}"][0] for name in actual]) for side in ("base", "merged"))
    found, size = np.concatenate(list(actual.values()), axis=1)
    if not (delta := merged - base).any():
        return None
    ratio = float((found - base) @ delta / (delta @ delta))
    # In 16 bits, a small delta's scale shows only in the sum over all rows.
    rounding = ROUNDING.get(precision, 0.0) * np.linalg.norm(size) / 4
    if not np.linalg.norm(found - base - ratio * delta) < max(
        0.2 * np.linalg.norm(found - merged), rounding, quantising
    ):
        return None
    if abs(ratio) < 0.05:
        return "They equal the base model's: the adapter was not merged into them."
    return f"The adapter's delta is there, scaled by {ratio:.3g}: look at lora_alpha, r and use_rslora."


def _rounding(tensors: list[torch.Tensor]) -> str | None:
    roundings = {rounded_to(to_array(tensor)) for tensor in tensors}
    if None in roundings:
        return None
    precision = "fp16" if "fp16" in roundings else "bf16"
    return f'They were rounded to {precision}. Merge and save in fp32, or declare precision = "{precision}".'
