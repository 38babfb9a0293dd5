"""Turns the names in a suite into folders on this machine, and lists the files in them that matter."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from harness.errors import CannotCheckError
from harness.files import is_lfs_pointer, read_json, typed_path
from harness.graphs.discovery import choose_graphs, find_graphs
from harness.wording import names

_CONFIGS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.py")
_PICKLED_WEIGHTS = ("pytorch_model*.bin", "adapter_model.bin")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def local(name: str, root: Path) -> Path:
    return root / typed_path(name)


def is_hub_id(key: str, name: str, root: Path) -> bool:
    # `dist/onnx` beside an existing `dist` is a path, and not something to ask the hub for.
    is_in_a_folder = "/" in name and local(name, root).parent.is_dir() and key != "model"
    return bool(_HUB_ID.fullmatch(name)) and not (is_in_a_folder or local(name, root).exists())


def _download(key: str, name: str, root: Path, revision: str | None, patterns: list[str]) -> Path:
    if not is_hub_id(key, name, root):
        raise CannotCheckError(f"{key}: {local(name, root)} does not exist.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise CannotCheckError(
            f"{key}: {name!r} is no folder in {root}, and could not be fetched from the Hugging Face Hub ({reason}). "
            "Check the name, the network and, for a private model, your login."
        ) from None


def _part_of_model(name: str, root: Path, revision: str | None, patterns: list[str]) -> Path:
    path = local(name, root)
    return path if path.exists() else _download("model", name, root, revision, patterns)


def outline_folder(name: str, root: Path, revision: str | None) -> Path:
    """Enough of a model to tell which pipelines apply."""
    folder = _part_of_model(name, root, revision, ["config.json", "adapter_config.json"])
    if folder.is_dir() and not (folder / "config.json").exists():
        remedy = " It holds an adapter: give it as `adapter`." if (folder / "adapter_config.json").exists() else ""
        raise CannotCheckError(f"model: {folder} has no config.json.{remedy}")
    if folder.is_file() and folder.suffix.lower() != ".onnx":
        raise CannotCheckError(f"model: {folder} is a file. Give the checkpoint's folder, or an .onnx file.")
    return folder


def config_folder(name: str, root: Path, revision: str | None) -> Path:
    """All of a model but its weights."""
    return _part_of_model(name, root, revision, list(_CONFIGS))


def weights_folder(key: str, name: str, root: Path, revision: str | None = None) -> Path:
    folder = local(name, root)
    if not folder.exists():
        folder = _download(key, name, root, revision, [*_CONFIGS, "*.safetensors"])
        if not any(folder.glob("*.safetensors")):
            folder = _download(key, name, root, revision, list(_PICKLED_WEIGHTS))
    needed = "adapter_config.json" if key == "adapter" else "config.json"
    if not (folder / needed).is_file():
        raise CannotCheckError(f"{key}: {folder} has no {needed}. Give the folder that save_pretrained() wrote.")
    if not weight_files(folder):
        raise CannotCheckError(f"{key}: {folder} has no weights (.safetensors or .bin).")
    return folder


def graph_paths(name: str, root: Path, variant: str | None) -> tuple[Path, list[Path]]:
    """An export's folder, and its graphs."""
    path = local(name, root)
    if path.is_file():
        return path.parent, [path]
    if path.is_dir():
        return path, find_graphs(path, variant)
    folder = _download("onnx", name, root, None, list(_CONFIGS))
    # A repository often holds many precisions, of which only one is wanted.
    graphs = choose_graphs(folder, _hub_files(name, folder), variant)
    stems = [graph.relative_to(folder).with_suffix("").as_posix() for graph in graphs]
    _download("onnx", name, root, None, [stem + ending for stem in stems for ending in (".onnx*", ".weights", ".data")])
    return folder, graphs


def _hub_files(name: str, snapshot: Path) -> list[Path]:
    """Where the repository's files will lie; without the network, those that are there."""
    from huggingface_hub import list_repo_files

    try:
        return [snapshot / file for file in list_repo_files(name, revision=snapshot.name)]
    except Exception:
        return list(snapshot.rglob("*.onnx"))


def config_files(folder: Path) -> list[Path]:
    return sorted({file for pattern in _CONFIGS for file in folder.glob(pattern) if file.is_file()})


def weight_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in ("*.safetensors", *_PICKLED_WEIGHTS) for file in folder.glob(pattern))


def require_real(file: Path) -> None:
    try:
        if is_lfs_pointer(file):
            raise CannotCheckError(f"{file}: is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    except OSError as error:
        raise CannotCheckError(f"{file}: cannot be read: {error.strerror}") from None


def require_whole_weights(folder: Path) -> None:
    """From the files' headers. A pickle has none, and shows a cut only when it is loaded."""
    for file in sorted([*folder.glob("model*.safetensors"), *folder.glob("adapter_model.safetensors")]):
        try:
            with safe_open(file, "numpy"):
                pass
        except SafetensorError as error:
            raise CannotCheckError(
                f"{file}: is cut short, or is no safetensors file ({error}). Copy it again."
            ) from None
    index = folder / "model.safetensors.index.json"
    if index.exists() and not (folder / "model.safetensors").exists():
        shards = sorted(set(read_json(index).get("weight_map", {}).values()))
        if missing := [shard for shard in shards if not (folder / shard).exists()]:
            raise CannotCheckError(f"{index}: names {names(missing)}, which the folder lacks. Copy all of the model.")
