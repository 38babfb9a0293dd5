"""Exports made by Optimum itself. It needs an older transformers than ours, so it gets its own environment."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_PACKAGES = ("torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.0")
_HOME = user_cache_path("equivalence-harness-tests")


def optimum_export(model: str | Path, task: str, *flags: str) -> Path:
    """`optimum-cli export onnx`, run once for each machine. Copy the folder before changing it."""
    contents = [file.read_bytes() for file in sorted(Path(model).glob("*")) if file.is_file()]
    recipe = repr((_PACKAGES, Path(model).name if contents else model, task, flags)).encode()
    folder = _HOME / f"{Path(model).name}-{hashlib.sha256(b''.join([recipe, *contents])).hexdigest()[:12]}"
    _HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            exporter = (_python(), "-m", "optimum.commands.optimum_cli", "export", "onnx")
            _run(*exporter, "--model", model, "--task", task, *flags, partial)
            partial.rename(folder)
    return folder


def optimum_whisper() -> Path:
    return optimum_export("openai/whisper-tiny", "automatic-speech-recognition-with-past")


def _python() -> Path:
    binary = Path("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if ready := os.environ.get("OPTIMUM_VENV"):
        return ready / binary
    venv = _HOME / "optimum-venv"
    installed = venv / "installed.txt"
    with FileLock(f"{venv}.lock"):
        if not installed.exists() or installed.read_text() != repr(_PACKAGES):
            _run(sys.executable, "-m", "venv", "--clear", venv)
            _run(venv / binary, "-m", "pip", "install", "--quiet", *_PACKAGES)
            installed.write_text(repr(_PACKAGES))
    return venv / binary


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}"
