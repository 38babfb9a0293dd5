"""Exports made by Optimum itself. It needs an older transformers than ours, so it gets environments of its own."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_PACKAGES = {"onnx": ("torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.0"), "openvino": ("optimum-intel==2.4.1",)}
_HOME = user_cache_path("equivalence-harness-tests")


def optimum_export(model: str | Path, task: str, *flags: str, runtime: str = "onnx") -> Path:
    """`optimum-cli export`, run once for each machine. Copy the folder before changing it."""
    contents = [file.read_bytes() for file in sorted(Path(model).glob("*")) if file.is_file()]
    recipe = repr((_PACKAGES[runtime], Path(model).name if contents else model, task, flags)).encode()
    folder = _HOME / f"{Path(model).name}-{hashlib.sha256(b''.join([recipe, *contents])).hexdigest()[:12]}"
    _HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            exporter = (_python(runtime), "-m", "optimum.commands.optimum_cli", "export", runtime)
            _run(*exporter, "--model", model, "--task", task, *flags, partial)
            partial.rename(folder)
    return folder


def optimum_whisper(*flags: str, runtime: str = "onnx") -> Path:
    return optimum_export("openai/whisper-tiny", "automatic-speech-recognition-with-past", *flags, runtime=runtime)


def _python(runtime: str) -> Path:
    binary = Path("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if runtime == "onnx" and (ready := os.environ.get("OPTIMUM_VENV")):
        return ready / binary
    venv, recipe = (
        _HOME / ("optimum-venv" if runtime == "onnx" else "optimum-intel-venv"),
        repr(_PACKAGES[runtime]) + sys.prefix * (runtime == "openvino"),
    )
    installed = venv / "installed.txt"
    with FileLock(f"{venv}.lock"):
        if not installed.exists() or installed.read_text() != recipe:
            _run(sys.executable, "-m", "venv", "--clear", venv)
            if runtime == "openvino":
                # It works with our torch and OpenVINO, which spares installing them again.
                libraries = Path(sysconfig.get_path("purelib", vars={"base": venv}))
                (libraries / "ours.pth").write_text(sysconfig.get_path("purelib"))
            _run(venv / binary, "-m", "pip", "install", "--quiet", "--no-compile", *_PACKAGES[runtime])
            installed.write_text(recipe)
    return venv / binary


def _run(*command: str | Path) -> None:
    # OpenVINO and NNCF send no telemetry where CI is set.
    # Only the few modules that are imported get compiled, and only once.
    environment = os.environ | {"CI": "true", "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}"
