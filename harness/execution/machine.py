"""What this machine is, for cache keys and reports, and how much work it can take at once."""

import hashlib
import os
import platform
import re
import subprocess
import sys
import zlib
from argparse import ArgumentTypeError
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from harness.errors import CannotCheckError
from harness.execution.cache import key
from harness.switches import positive

_SHOWN = ("equivalence-harness", "torch", "transformers", "peft", "onnxruntime")
_ALSO_COMPUTING = (
    *("onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-directml", "onnxruntime-qnn", "onnx", "onnx-ir"),
    *("onnxscript", "numpy", "torchaudio", "tokenizers", "sentencepiece", "sacremoses", "safetensors"),
    *("soundfile", "av", "soxr", "jinja2"),
)
_ALSO_IMPORTED = ("accelerate", "huggingface_hub", "ml_dtypes", "scipy", "librosa")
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


def _locations(module: str) -> set[Path]:
    """Where it may be imported from, found without importing it.

    Every finder is asked, because a folder of the user's with the same name can hide an editable install here and
    not in a worker.
    """
    specs = (finder.find_spec(module, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    files = (Path(spec.origin).resolve() for spec in specs if spec and spec.origin and spec.has_location)
    return {file.parent if file.stem == "__init__" else file for file in files}


@cache
def _dist_infos(folder: Path) -> list[str]:
    is_for_installs = folder.name in ("site-packages", "dist-packages") and folder.is_dir()
    return sorted(file.name for file in folder.iterdir() if file.suffix == ".dist-info") if is_for_installs else []


def _stamps(folder: str, seen: set[str]) -> Iterator[str]:
    """Size and change times of every file below: reading a library's source would take too long."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name == "__pycache__" or entry.name.startswith("."):
                continue
            if entry.is_file():
                yield _stamp(entry)
            elif entry.is_dir():
                target = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                if target not in seen:
                    seen.add(target)
                    yield from _stamps(target, seen)


def _stamp(file: Path | os.DirEntry[str]) -> str:
    status = file.stat()
    return f"{os.fspath(file)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _library_state(module: str, location: Path) -> str:
    """A version does not tell two commits apart, nor a checkout from what it was before an edit."""
    names = (name for name in _dist_infos(location.parent) if name.lower().startswith((f"{module}-", f"{module}_")))
    # An installer lists the hash of each file that it wrote.
    records = [file.read_bytes() for name in names if (file := location.parent / name / "RECORD").is_file()]
    if records:
        return key([zlib.crc32(record) for record in records])
    if location.is_dir():
        return key(sorted(_stamps(str(location), set())))
    # A library in a zip file has no path of its own.
    return _stamp(next(filter(Path.exists, (location, *location.parents))))


def _runtime_libraries() -> set[str]:
    """What the runtimes import. A new one brings a library that no list here names."""
    sources = (file.read_text("utf-8") for file in (Path(__file__).parents[1] / "runtimes").rglob("*.py"))
    imported = {name for source in sources for name in re.findall(r"^\s*(?:import|from) (\w+)", source, re.MULTILINE)}
    return imported - sys.stdlib_module_names - {"harness"}


def _libraries() -> dict[str, list[str]]:
    modules = (name.replace("-", "_") for name in (*_SHOWN, *_ALSO_COMPUTING, *_ALSO_IMPORTED, *_runtime_libraries()))
    return {module: sorted(_library_state(module, place) for place in _locations(module)) for module in modules}


@cache
def software_key() -> str:
    return key(_code_digest(), environment(), _versions(_ALSO_COMPUTING), _libraries())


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
