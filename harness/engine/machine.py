"""What this machine is, for cache keys and reports, and how much work it can take at once."""

import hashlib
import os
import platform
import subprocess
from argparse import ArgumentTypeError
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from harness.engine.cache import key
from harness.errors import CannotCheckError
from harness.switches import positive

_SHOWN = ("equivalence-harness", "torch", "transformers", "peft", "onnxruntime")
_ALSO_COMPUTING = (
    *("onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-directml", "onnxruntime-qnn", "onnx", "onnx-ir"),
    *("onnxscript", "numpy", "torchaudio", "tokenizers", "sentencepiece", "sacremoses", "safetensors"),
    *("soundfile", "soxr", "jinja2"),
)
_ISA_SETTINGS = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR")
_WORKER_OVERHEAD = 1 << 30
_MOST_WORKERS = 8


def _versions(names: tuple[str, ...]) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@cache
def _cpu() -> dict[str, str]:
    with suppress(OSError):
        rows = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines())
        return {name.strip(): value.strip() for name, _, value in rows}
    return {}


@cache
def environment() -> dict[str, str]:
    cpu = _cpu().get("model name") or platform.processor()
    return _versions(_SHOWN) | {"python": platform.python_version(), "cpu": f"{cpu} ({platform.machine()})"}


@cache
def _code_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


@cache
def software_key() -> str:
    return key(_code_digest(), environment(), _versions(_ALSO_COMPUTING))


def shared_software() -> dict[str, str]:
    """What every machine of a cluster must have alike."""
    return _versions(_SHOWN) | {"equivalence-harness's code": _code_digest()[:12]}


def machine_key(uses_gpu: bool) -> str:
    """All about this machine that can change a number."""
    instructions = [_cpu().get("flags") or _cpu().get("Features"), *map(os.environ.get, _ISA_SETTINGS)]
    gpus: object = None
    if uses_gpu:
        with suppress(OSError):
            query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"]
            gpus = subprocess.run(query, capture_output=True).stdout, os.environ.get("CUDA_VISIBLE_DEVICES")
    return key(software_key(), instructions, gpus)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _fitting(memory: int, weights: int) -> int:
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(1, min(_cores(), _MOST_WORKERS, memory // (2 * weights + _WORKER_OVERHEAD)))


def default_workers(weights: int, device: str) -> int:
    """Decoding is bound by memory and gains little from threads, so cores go to processes while the model fits."""
    return _fitting(psutil.virtual_memory().available, weights) if device == "cpu" else 1


def threads_per_worker(weights: int) -> int:
    """Does not follow the number of workers in use, so that no result does."""
    if not (setting := os.environ.get("EQUIV_THREADS")):
        return _cores() // _fitting(psutil.virtual_memory().total, weights)
    try:
        return positive(setting)
    except ArgumentTypeError as error:
        raise CannotCheckError(f"EQUIV_THREADS: {error}") from None
