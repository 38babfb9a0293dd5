"""Runs `equiv` inside the test's process, so that all runs share one import of torch."""

import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from harness.cli import main
from harness.results import Results

REPOSITORY = Path(__file__).parents[1]
MODELS = REPOSITORY / "models"
CLIPS = REPOSITORY / "clips"


@dataclass
class Outcome:
    status: int
    output: str
    results: Results | None

    @property
    def findings(self):
        return self.results.findings

    @property
    def suite(self):
        (suite,) = self.results.suites.values()
        return suite

    @property
    def causes(self):
        """The pipeline and stage of each finding that follows from no other."""
        return [(finding.pipeline, finding.stage) for finding in self.findings if not finding.follows]


def equiv(folder, *arguments):
    """Runs the command in that folder."""
    output = io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main([str(argument) for argument in arguments])
    file = Path(folder) / "reports" / "results.json"
    return Outcome(status, output.getvalue(), Results.model_validate_json(file.read_bytes()) if file.exists() else None)


def check(folder, *switches, **flags):
    """`equiv check` on one suite from flags: `check(tmp_path, "--no-probes", model=..., clips=...)`."""
    return equiv(folder, "check", *switches, *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items()))


def write_suite(folder, name="suite", **table):
    plain = json.loads(json.dumps({"suites": {name: table}}, default=str))
    (Path(folder) / "equivalence.toml").write_text(tomli_w.dumps(plain), encoding="utf-8")


def write_clips(folder, *ids):
    """A manifest of some of the repository's clips or sentences."""
    lines = [
        line
        for name in ("manifest.jsonl", "sentences.jsonl")
        for line in (CLIPS / name).read_text("utf-8").splitlines()
    ]
    rows = {row["id"]: row for row in map(json.loads, lines)}
    for row in rows.values():
        if "audio_filepath" in row:
            row["audio_filepath"] = str(CLIPS / row["audio_filepath"])
    manifest = Path(folder) / "clips.jsonl"
    manifest.write_text("".join(json.dumps(rows[name]) + "\n" for name in ids), encoding="utf-8")
    return manifest
