"""Whether the gate names the module in which a fault was planted at random.

usage: python -m benchmarks.sites [--only NAME ...] [--faults N] [--seed N]
"""

import argparse
import random
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.process import EQUIV, expect, measure
from benchmarks.tables import header, print_row
from devkit.planting import KINDS, fuse, plant_at_random, scramble
from devkit.projects import MODELS, results_in, write_clips, write_suite
from harness.families import open_family
from harness.specs import Settings
from harness.suite.sources import Named, weights_folder
from harness.weights.loading import load_merged
from tests.artefacts.optimum import optimum_export
from tests.artefacts.suites import SPLIT
from tests.artefacts.surgery import copy_of

MERGED = ("encoder_model", "decoder_model_merged")
# With Optimum's task, the sets of graphs to take in turn, and a case.
SUBJECTS = {
    "openai/whisper-tiny": ("automatic-speech-recognition-with-past", (SPLIT, MERGED), "en_6"),
    "google-t5/t5-small": ("text2text-generation-with-past", (SPLIT, MERGED), "es_1"),
    "facebook/wav2vec2-base-960h": ("automatic-speech-recognition", (("model",),), "en_6"),
    str(MODELS / "granite-mini"): (None, (("encoder", "decoder", "embed_tokens"),), "en_6"),
}
FORMS = {"as exported": (), "names scrambled": (scramble,), "fused and scrambled": (fuse, scramble)}


def layer_of(module: str) -> str:
    """Outside the numbered layers, a module is a layer of its own."""
    found = re.match(r".*?\.\d+(?=\.|$)", module)
    return found[0] if found else module


def check(model: str, folder: Path, faults: int, chance: random.Random) -> list[tuple[bool, bool]]:
    task, layouts, case = SUBJECTS[model]
    clips = write_clips(folder, case)
    if task:
        export = optimum_export(model, task)
    else:
        command = [*EQUIV[:-1], "export", "--model", model, "--clips", clips, "--out", "dist"]
        expect(0, measure(command, folder, folder / "cache"))
        export = folder / "dist" / "onnx"
    weights = weights_folder(Named("model", model), folder, False)
    trained = load_merged(open_family(weights, Settings()), weights).model
    planted, extra = {}, {}
    for number in range(faults):
        graphs, form = layouts[number % len(layouts)], chance.choice(list(FORMS))
        copy = copy_of(export, folder / f"f{number}", *graphs)
        file = copy / f"{chance.choice([name for name in graphs if 'embed' not in name])}.onnx"
        module, kind = plant_at_random(file, trained, chance.choice(KINDS), chance)
        for change in FORMS[form]:
            change(file)
        planted[copy.name], extra[copy.name] = (file.name, form, kind, module), {"onnx": copy}
    write_suite(folder, model=model, clips=clips, pipelines=list(extra), extra=extra)
    measure([*EQUIV, "--no-probes", "--update"], folder, folder / "cache")
    results, scores = results_in(folder), []
    sites = {finding.pipeline: finding.site for finding in results.findings if finding.site}
    for name, (*facts, module) in planted.items():
        pipeline, site = results.suites["suite"].pipelines[name], sites.get(name)
        if pipeline.verdict == "pass":
            print_row(Path(model).name, *facts, module, "", f"It passes, with a logit error of {pipeline.error}.")
            continue
        named = site.module or site.between if site else pipeline.not_checked
        print_row(
            Path(model).name, *facts, module, "the same" if named == module else named, (site and site.cause) or ""
        )
        scores.append((layer_of(str(named)) == layer_of(module), named == module))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--faults", type=int, default=8, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    arguments, scores = parser.parse_args(), []
    print(header("Model", "File", "Form", "Fault", "Planted in", "Site", "Cause"))
    for model in (model for model in SUBJECTS if any(part in model for part in arguments.only)):
        with tempfile.TemporaryDirectory() as scratch:
            scores += check(model, Path(scratch), arguments.faults, random.Random(f"{model[-9:]}{arguments.seed}"))
    in_layer, exact = map(sum, zip(*scores, strict=True))
    print(f"\n{len(scores)} faults that fail the gate: {in_layer} in the right layer, {exact} at the exact module.")
    sys.exit(in_layer < len(scores) or exact < 0.85 * len(scores))


if __name__ == "__main__":
    main()
