"""A runtime is one file: the manual's example, added to a copy of the package."""

import os
import re
import shutil
import subprocess
import sys

from benchmarks.faults import edits
from devkit.projects import MODELS, REPOSITORY, results_in, write_clips, write_suite

MOONSHINE = MODELS / "moonshine-mini"


def test_the_example_of_the_manual_is_a_key_and_catches_a_fault(tmp_path):
    package = shutil.copytree(REPOSITORY / "harness", tmp_path / "source" / "harness")
    page = (REPOSITORY / "docs" / "architecture.md").read_text("utf-8")
    (package / "runtimes" / "mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    with edits.tensors_of(shutil.copytree(MOONSHINE, tmp_path / "wrong") / "model.safetensors") as tensors:
        tensors["model.decoder.norm.weight"] *= 1.01
    suite = {"model": MOONSHINE, "clips": write_clips(tmp_path, "en_6"), "generate": {"num_beams": 2}}
    write_suite(tmp_path, mine=MOONSHINE, extra={"wrong": {"mine": "wrong"}}, pipelines=["mine", "wrong"], **suite)

    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    subprocess.run([sys.executable, "-m", "harness", "check", "--update", "--no-probes"], cwd=tmp_path, env=environment)
    results = results_in(tmp_path)
    assert [(finding.pipeline, finding.code) for finding in results.findings] == [("wrong", "logits-differ")]
    assert results.suites["suite"].pipelines["mine"].cases["en_6"].text == "ten of clubs"
