"""Turns the names in a suite into folders on this machine, and lists the files in them that matter."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from harness.errors import CannotCheckError, LanguageError
from harness.families.kinds.languages import model_code
from harness.files import is_lfs_pointer, read_json, typed_path
from harness.graphs.discovery import choose_graphs, find_graphs
from harness.model_files import ADAPTER_CONFIG
from harness.specs import Precision
from harness.suite.config import Suite
from harness.suite.hub import HUB_ID, Repository
from harness.wording import names

_PICKLED_WEIGHTS = ("pytorch_model*.bin", "adapter_model.bin", "adapter.*.bin")
# In the order in which transformers and peft look for them.
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_BASE_WEIGHTS = ("model", "pytorch_model")
_HALF: dict[object, Precision] = {"float16": "fp16", "F16": "fp16", "bfloat16": "bf16", "BF16": "bf16"}
# For each runtime: a file that all its folders have, and what makes them.
_CONVERTED = {
    "ctranslate2": ("model.bin", "ct2-transformers-converter"),
    "openvino": ("*.xml", "`optimum-cli export openvino` or ovc"),
}


def local(name: str, root: Path) -> Path:
    return root / typed_path(name)


def is_hub_id(key: str, name: str, root: Path) -> bool:
    if not (parts := HUB_ID.fullmatch(name)):
        return False
    # `dist/onnx` beside an existing `dist` is a path, and not something to ask the hub for.
    top, slash, _ = parts["repository"].partition("/")
    is_in_a_folder = slash and (root / top).is_dir() and (key != "model" or parts["path"])
    return not (is_in_a_folder or local(name, root).exists())


@dataclass(frozen=True)
class Named:
    """A folder, a file or a hub id, under the suite's key that gives it."""

    key: str
    name: str
    revision: str | None = None
    language: str | None = None
    """Of a model that has weights for each language, as MMS does."""


@lru_cache(maxsize=8)
def _repository(key: str, name: str, revision: str | None, root: Path) -> Repository:
    """Asked for several times in a run, and each would be a request."""
    if not is_hub_id(key, name, root):
        raise CannotCheckError(f"{key}: {local(name, root)} does not exist.")
    return Repository(key, name, revision, root)


def _on_the_hub(named: Named, root: Path) -> Repository | None:
    return None if local(named.name, root).exists() else _repository(named.key, named.name, named.revision, root)


def config_folder(named: Named, root: Path) -> Path:
    """All of a model but the weights that every language shares."""
    if not (repository := _on_the_hub(named, root)):
        return local(named.name, root)
    repository.fetch(_language_weights(repository, named.language))
    return repository.path


def _language_weights(repository: Repository, language: str | None) -> list[Path]:
    files = [file for file in repository.files if file.parent == repository.path]
    # Safetensors come last, and so replace the pickles.
    by_code = {
        file.stem.removeprefix("adapter."): file
        for pattern in ("adapter.*.bin", "adapter.*.safetensors")
        for file in files
        if file.match(pattern)
    }
    if not (language and by_code):
        return []
    try:
        return [by_code[model_code(language, by_code)]]
    except LanguageError:
        # The family refuses it, and names the rows.
        return []


def reference_names(suite: Suite, root: Path) -> tuple[Named, Named | None]:
    """The base model and the adapter. `model` may be an adapter's folder, which names its base."""
    model = Named("model", suite.model, suite.revision)
    adapter = Named("adapter", suite.adapter) if suite.adapter else None
    folder = config_folder(model, root)
    if not (folder / ADAPTER_CONFIG).exists():
        return model, adapter
    if (folder / "config.json").exists() and _has_base_weights(model, folder, root):
        return model, adapter or model
    if adapter and local(adapter.name, root) != local(model.name, root):
        raise CannotCheckError(f"model: {folder} holds only an adapter, and `adapter` gives another. Name its base.")
    config = read_json(folder / ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path") or ""
    if not (base and (local(base, root).is_dir() or is_hub_id("model", base, root))):
        raise CannotCheckError(
            f"model: {folder} holds an adapter, whose base model ({base or 'not named'}) is not here. "
            "Give the base as `model`, and this folder as `adapter`."
        )
    return Named("model", base, config.get("revision")), model


def _has_base_weights(model: Named, folder: Path, root: Path) -> bool:
    repository = _on_the_hub(model, root)
    files = [file for file in repository.files if file.parent == folder] if repository else folder.iterdir()
    return any(file.suffix in (".safetensors", ".bin") and file.name.startswith(_BASE_WEIGHTS) for file in files)


def model_folder(named: Named, root: Path) -> Path:
    """Enough of the reference to tell which pipelines apply."""
    folder = config_folder(named, root)
    if folder.is_dir() and not weight_files(folder):
        refuse_converted("model", folder)
    if folder.is_dir() and not (folder / "config.json").exists():
        raise CannotCheckError(f"model: {folder} has no config.json.")
    if folder.is_file() and folder.suffix.lower() != ".onnx":
        raise CannotCheckError(f"model: {folder} is a file. Give the checkpoint's folder, or an .onnx file.")
    return folder


def adapter_folder(named: Named, root: Path) -> Path:
    if not ((folder := config_folder(named, root)) / ADAPTER_CONFIG).is_file():
        raise CannotCheckError(
            f"adapter: {folder} has no {ADAPTER_CONFIG}. Give the folder that save_pretrained() wrote."
        )
    return folder


def loaded_weights(folder: Path, present: Collection[Path]) -> list[Path]:
    """Those that from_pretrained() reads. A repository often holds the same weights in several forms."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    choices = [config["transformers_weights"]] if config.get("transformers_weights") else _CHECKPOINTS
    first = next((folder / name for name in choices if folder / name in present), None)
    shards = read_json(first).get("weight_map", {}).values() if first and first.suffix == ".json" else ()
    wanted = {folder / shard for shard in shards} or {first}
    # Code that comes with a model may read any of its files.
    has_code = "auto_map" in config
    return [file for file in present if file in wanted or (has_code and file.suffix == ".safetensors")]


def weights_folder(named: Named, root: Path, is_adapter: bool = False) -> Path:
    key, folder = named.key, config_folder(named, root)
    if repository := _on_the_hub(named, root):
        present = [file for file in repository.files if file.parent == folder]
        adapter = [folder / name for name in _ADAPTERS if folder / name in present][:1]
        repository.fetch(adapter if is_adapter else adapter + loaded_weights(folder, present))
    has_weights = any(file.name.startswith("adapter_") == is_adapter for file in weight_files(folder))
    if not has_weights:
        refuse_converted(key, folder)
    if not (is_adapter or has_weights) and (folder / ADAPTER_CONFIG).exists():
        raise CannotCheckError(
            f"{key}: {folder} holds only an adapter: nothing was merged. "
            "Call merge_and_unload() before save_pretrained(), or give this folder as `adapter`."
        )
    if not (is_adapter or (folder / "config.json").is_file()):
        raise CannotCheckError(f"{key}: {folder} has no config.json. Give the folder that save_pretrained() wrote.")
    if not has_weights:
        raise CannotCheckError(f"{key}: {folder} has no weights (.safetensors or .bin).")
    return folder


def converted_for(folder: Path) -> str | None:
    """The key of the runtime whose converter wrote this folder."""
    return next((key for key, (pattern, _) in _CONVERTED.items() if any(folder.glob(pattern))), None)


def refuse_converted(key: str, folder: Path) -> None:
    """For a folder that lacks what its key stands for."""
    if (runtime := converted_for(folder)) and runtime != key:
        trained = ", and the checkpoint that it was made from as `model`" if key == "model" else ""
        raise CannotCheckError(f"{key}: {folder} was converted for {runtime}. Give it as `{runtime}`{trained}.")


def whole_folder(named: Named, root: Path) -> Path:
    key, folder = named.key, local(named.name, root)
    if folder.is_file():
        raise CannotCheckError(f"{key}: {folder} is a file. Give the folder that holds it.")
    if repository := _on_the_hub(named, root):
        folder = repository.path
        repository.fetch(file for file in repository.files if folder in file.parents)
    if key in _CONVERTED and not any(folder.glob(_CONVERTED[key][0])):
        refuse_converted(key, folder)
        raise CannotCheckError(
            f"{key}: {folder} has no {_CONVERTED[key][0]}. Give the folder that {_CONVERTED[key][1]} wrote."
        )
    return folder


def stored_precision(folder: Path) -> Precision:
    """What from_pretrained() loads it as: the config's dtype, or else its tensors'."""
    config = read_json(folder / "config.json")
    dtype = config.get("dtype") or config.get("torch_dtype")
    for file in sorted(folder.glob("model*.safetensors"))[: not dtype]:
        with safe_open(file, "numpy") as tensors:
            stored = (tensors.get_slice(name).get_dtype() for name in tensors.keys())  # noqa: SIM118
            dtype = next((one for one in stored if "F" in one), None)
    return _HALF.get(dtype, "fp32")


def graph_paths(
    name: str, root: Path, variant: str | None, sidecars: Callable[[Path], Iterable[str]]
) -> tuple[Path, list[Path], list[Path]]:
    """An export's folder, the graphs to run, and all the graphs that it holds. `sidecars` reads a graph's."""
    path = local(name, root)
    if path.is_file():
        return path.parent, [path], [path]
    if path.is_dir():
        if not (found := _graphs_among(path, path.rglob("*"))):
            refuse_converted("onnx", path)
        return path, find_graphs(path, variant), found
    repository = _repository("onnx", name, None, root)
    if repository.path in repository.files:
        folder, graphs, found = repository.path.parent, [repository.path], [repository.path]
    else:
        # A repository often holds many precisions, of which only one is wanted.
        folder = repository.path
        files = [file for file in repository.files if folder in file.parents]
        graphs, found = choose_graphs(folder, files, variant), _graphs_among(folder, files)
    # transformers.js keeps its configs above its `onnx` folder.
    configs = repository.configs_in([folder, folder.parent, *(graph.parent for graph in graphs)])
    repository.fetch([*configs, *graphs])
    if not (data := [graph.parent / sidecar for graph in graphs for sidecar in sidecars(graph)]):
        return folder, graphs, found
    repository.fetch_unlinked([*configs, *graphs, *filter(repository.holds, data)])
    unlinked = repository.unlinked
    return unlinked(folder), list(map(unlinked, graphs)), list(map(unlinked, found))


def _graphs_among(folder: Path, files: Iterable[Path]) -> list[Path]:
    graphs = (file for file in files if file.suffix.lower() in (".onnx", ".ort") and not file.is_dir())
    return visible(folder, graphs)


def visible(folder: Path, files: Iterable[Path]) -> list[Path]:
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts))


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
