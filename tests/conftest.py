import functools
import importlib

import pytest

from devkit.projects import MODELS, write_clips
from harness.execution.workers import start_importing
from tests.gate import equiv

# pytester unloads what its runs import. The gate imports these late, and their state must outlive such a run.
for name in ("heap", "sharedctypes", "forkserver", "popen_forkserver", "resource_tracker", "synchronize"):
    importlib.import_module(f"multiprocessing.{name}")
importlib.import_module("pebble")

# The tests start a thousand workers, which would each import some of these.
IMPORTED_ONCE = [
    "harness.diagnose.replay",
    "onnxscript",
    "sacremoses",
    "torch.onnx._internal.exporter._compat",
    *(f"harness.families.{name}" for name in ("whisper", "ctc", "marian", "granite_speech")),
    *(
        f"transformers.models.{name}.{part}_{name}"
        for name in ("whisper", "wav2vec2", "marian", "granite_speech", "granite", "blip_2")
        for part in ("modeling", "processing")
    ),
]


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """One cache for all tests, apart from the user's: most of them share their reference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EQUIV_CACHE", str(tmp_path_factory.mktemp("cache")))
        start_importing(loads_models=True, also=IMPORTED_ONCE)
        yield


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives a miniature's `equiv export` folder, made once. Copy it before changing it."""

    @functools.cache
    def export(name):
        folder = tmp_path_factory.mktemp(name)
        clips = write_clips(folder, *(("es_1", "es_2", "es_3") if "marian" in name else ("en_2", "en_6", "pt_1")))
        outcome = equiv(folder, "export", "--model", MODELS / name, "--clips", clips, "--out", "dist")
        assert outcome.status == 0, outcome.output
        return folder / "dist"

    return export
