"""Fetches from the Hugging Face Hub the files that will be read, and no others."""

import glob
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.errors import CannotCheckError, describe
from harness.model_files import CONFIG_PATTERNS

_PART = r"\w[\w.-]*"
HUB_ID = re.compile(rf"(?P<repository>{_PART}(/{_PART})?)(?P<path>(/{_PART})*)(@(?P<revision>\w[\w./+-]*))?")
"""`owner/name/subfolder@revision`. The revision comes last, as it may hold slashes too."""
# Where a processor keeps its further parts.
_PROCESSOR_FOLDERS = ("tokenizer", "feature_extractor", "chat_templates")
_TOO_MANY_REQUESTS, _SERVER_ERROR = 429, 500


class Repository:
    """One commit of a repository. Paths are where its files lie in the hub's cache, once they are fetched."""

    def __init__(self, key: str, name: str, revision: str | None, root: Path) -> None:
        parts = HUB_ID.fullmatch(name)
        assert parts
        if revision and parts["revision"] not in (None, revision):
            raise CannotCheckError(f"{key}: {name!r} names another revision than `revision` ({revision}). Keep one.")
        self._key, self._name, self._root, self._id = key, name, root, parts["repository"]
        inside = parts["path"].strip("/")
        self._snapshot = self._download(parts["revision"] or revision, **_config_patterns(inside))
        self.path = self._snapshot / inside
        """What the hub id names: the repository, or a folder or file in it."""
        self.files = self._list()
        if inside and not any(file.is_relative_to(self.path) for file in self.files):
            raise CannotCheckError(f"{key}: the hub repository {self._id} has no {inside!r} at that revision.")
        parts_of_the_processor = (file for file in self.files if file.parent.name.endswith(_PROCESSOR_FOLDERS))
        self.fetch(file for file in parts_of_the_processor if file.parents[1] == self.path and _is_config(file))

    def _download(self, revision: str | None, **options: Any) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        try:
            with disable_progress_bars():
                return Path(snapshot_download(self._id, revision=revision, **options))
        except Exception as error:
            reason = str(error.__cause__ or error).strip().splitlines()[0]
            raise CannotCheckError(
                f"{self._key}: {self._name!r} is no folder in {self._root}, and could not be fetched from the Hugging "
                f"Face Hub ({reason}). Check the name, the network and, for a private model, your login."
            ) from None

    def _list(self) -> list[Path]:
        """When the hub cannot be reached, the files that were fetched before."""
        from huggingface_hub import list_repo_files
        from huggingface_hub.errors import HfHubHTTPError

        try:
            return [self._snapshot / file for file in list_repo_files(self._id, revision=self._snapshot.name)]
        except HfHubHTTPError as error:
            if _TOO_MANY_REQUESTS != error.response.status_code < _SERVER_ERROR:
                raise CannotCheckError(
                    f"{self._name}: the Hugging Face Hub does not list its files: {describe(error)}"
                ) from None
        except Exception:
            # The Hub's client has no one class for a network that is down or switched off.
            pass
        return list(filter(Path.is_file, self._snapshot.rglob("*")))

    def _patterns(self, files: Iterable[Path]) -> list[str]:
        return [glob.escape(file.relative_to(self._snapshot).as_posix()) for file in files]

    def fetch(self, files: Iterable[Path]) -> None:
        if missing := [file for file in files if not file.exists()]:
            self._download(self._snapshot.name, allow_patterns=self._patterns(missing))

    def configs_in(self, folders: Iterable[Path]) -> list[Path]:
        places = set(folders)
        return [file for file in self.files if file.parent in places and _is_config(file)]

    def holds(self, path: Path) -> bool:
        return path.is_relative_to(self._snapshot) and ".." not in path.parts

    def unlinked(self, path: Path) -> Path:
        """Where `fetch_unlinked` puts it. That is in the repository's own cache, and so is deleted with it."""
        return self._snapshot.parents[1] / "equivalence" / self._snapshot.name / path.relative_to(self._snapshot)

    def fetch_unlinked(self, files: Iterable[Path]) -> None:
        """The cache holds symlinks to its blobs, and ONNX Runtime refuses external data that lies behind one."""
        missing = [file for file in files if not self.unlinked(file).exists()]
        for file in filter(Path.exists, missing):
            (copy := self.unlinked(file)).parent.mkdir(parents=True, exist_ok=True)
            # An interrupted copy must not count as the file.
            with tempfile.TemporaryDirectory(prefix=".", dir=copy.parent) as scratch:
                shutil.copyfile(file, Path(scratch) / copy.name).replace(copy)
        if remote := [file for file in missing if not file.exists()]:
            place = self.unlinked(self._snapshot)
            self._download(self._snapshot.name, allow_patterns=self._patterns(remote), local_dir=place)


def _is_config(file: Path) -> bool:
    return any(map(file.match, CONFIG_PATTERNS))


def _config_patterns(folder: str) -> dict[str, list[str]]:
    """The hub's `*` also matches a slash, and so would fetch those of every checkpoint below the folder."""
    start = f"{folder}/" if folder else ""
    return {"allow_patterns": [start + pattern for pattern in CONFIG_PATTERNS], "ignore_patterns": [f"{start}*/*"]}
