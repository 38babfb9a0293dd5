"""`equivalence.toml` and command-line flags, validated into suites."""

import pkgutil
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from harness.errors import CannotCheckError
from harness.results import NATIVE, Normaliser
from harness.specs import LONG_FORM_SETTINGS, Client, GraphRole, Precision
from harness.wording import nearest

_KL_NEEDS_PRECISION = "`max_kl` is a budget for reduced precision. Declare one with `precision`"
_BELONGS_IN = {"compute_type": "runtime_options"} | dict.fromkeys(
    (*LONG_FORM_SETTINGS, "num_beams", "max_new_tokens", "task"), "generate"
)
CONFIG_NAME = "equivalence.toml"
BUILT_IN_PIPELINES = (NATIVE, "merged", "manual", "onnx")
_BUILT_IN_RUNTIMES = ("checkpoint", "clients", "configs", "external", "graphs", "offers", "rewrite")
FOLDER_RUNTIMES = [
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "runtimes")])
    if module.name not in (*_BUILT_IN_RUNTIMES, *BUILT_IN_PIPELINES) and not module.name.startswith("_")
]
"""Each is a key that names a folder, and the name of the pipeline that opens it."""
CLIENT_OF: dict[Client, str] = {
    "faster-whisper": "ctranslate2",
    "onnx-asr": "onnx",
    "sherpa-onnx": "onnx",
    "openvino-genai": "openvino",
}
"""The key that names what each client runs."""


def _plain_name(name: str) -> str:
    # Names become file names and parts of test ids.
    if not (0 < len(name) <= 100 and name[0].isalnum() and all(c.isalnum() or c in "._- +" for c in name)):
        raise ValueError("a name starts with a letter or digit and holds only those, spaces and . _ - +")
    return name


def _quoted(keys: list[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _comma_listed(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _dashed(value: object) -> object:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_plain_name)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(_comma_listed), Field(min_length=1)]
_Parts = Annotated[list[Text], BeforeValidator(_listed), Field(min_length=1)]
Share = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Artefact(_Table):
    """The keys that a suite and each of its further pipelines have in common."""

    merged: Text | None = None
    onnx: Text | None = None
    variant: Text | None = None
    precision: Annotated[Precision, BeforeValidator(_lower)] = "fp32"
    providers: Names | None = None
    tolerance: Positive | None = None
    allow_ties: bool = False
    max_wer_increase: Share = 0.0
    max_wer: Share | None = None
    max_kl: Positive | None = None
    timeout: Positive | None = None
    client: Annotated[Client, BeforeValidator(_dashed)] | None = None
    runtime_options: dict[str, Any] = {}
    folders: dict[str, Text] = {}
    """The keys of `FOLDER_RUNTIMES`, gathered."""

    @model_validator(mode="before")
    @classmethod
    def _gather_folders(cls, table: Any) -> Any:
        if not (isinstance(table, dict) and (folders := {key: table[key] for key in FOLDER_RUNTIMES if key in table})):
            return table
        return {key: value for key, value in table.items() if key not in folders} | {"folders": folders}

    @property
    def exports(self) -> list[str]:
        """The keys that name a folder for some runtime."""
        return [*["onnx"] * bool(self.onnx), *self.folders]

    @model_validator(mode="after")
    def _keys_have_their_folder(self) -> Self:
        if self.client and CLIENT_OF[self.client] not in self.exports:
            raise ValueError(f"the client {self.client} runs a folder given as `{CLIENT_OF[self.client]}`, and none is")
        if self.runtime_options and len(self.exports) != 1:
            raise ValueError(
                f"`runtime_options` are for one runtime. Give exactly one of {_quoted(['onnx', *FOLDER_RUNTIMES])} "
                "beside them, and any other in a further pipeline"
            )
        if self.variant and not self.onnx:
            raise ValueError("`variant` picks files of an `onnx` folder, and none is given")
        return self


class Extra(Artefact):
    graphs: dict[GraphRole, _Parts] = {}
    python: Text | None = None
    command: Annotated[list[str], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_thing_to_run(self) -> Self:
        if sum(map(bool, (self.merged, self.onnx or self.graphs, self.python, self.command, *self.folders))) != 1:
            others = _quoted([*FOLDER_RUNTIMES, "python", "command"])
            raise ValueError(f"give exactly one of `merged`, `onnx` (and/or `graphs`), {others}")
        if self.max_kl and self.precision == "fp32":
            raise ValueError(_KL_NEEDS_PRECISION)
        if self.command and not any(mark in part for part in self.command for mark in ("{audio}", "{file}", "{text}")):
            raise ValueError("`command` gets no input: put {audio}, {file} or {text} in an argument")
        return self


class Suite(Artefact):
    model: Text
    clips: Text
    adapter: Text | None = None
    revision: Text | None = None
    pipelines: Names | None = None
    language: Annotated[Text, BeforeValidator(_lower)] | None = None
    source_language: Annotated[Text, BeforeValidator(_lower)] | None = None
    system: str | None = None
    prompt: str | None = None
    generate: dict[str, Any] = {}
    normaliser: Normaliser = "basic"
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    trust_remote_code: bool = False
    sample_rate: Annotated[int, Field(gt=0)] = 16000
    extra: dict[Name, Extra] = {}

    @property
    def clients(self) -> dict[str, str]:
        """The name of each pipeline that a `client` adds, and of the one whose files it runs."""
        own: dict[str, str] = {self.client: CLIENT_OF[self.client]} if self.client else {}
        return own | {f"{name}+{table.client}": name for name, table in self.extra.items() if table.client}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        known = [*BUILT_IN_PIPELINES, *self.folders, *self.extra, *self.clients]
        if taken := set(self.extra) & {*BUILT_IN_PIPELINES, *self.folders, *self.clients}:
            raise ValueError(f"`extra.{taken.pop()}` has the name of a built-in pipeline: rename it")
        if taken := set(self.extra) & {"model", "adapter"}:
            raise ValueError(f"`extra.{taken.pop()}`: results list the reference's files under that name. Rename it")
        for name in self.pipelines or ():
            if name not in known:
                raise ValueError(f"unknown pipeline {name!r}{nearest(name, known)}; there are {', '.join(known)}")
        if self.precision != "fp32" and not (self.onnx or self.merged or self.folders):
            raise ValueError(
                f"`precision` describes the files of {_quoted(['onnx', 'merged', *FOLDER_RUNTIMES])}, and none is given"
            )
        if self.max_kl and {self.precision, *(table.precision for table in self.extra.values())} == {"fp32"}:
            raise ValueError(_KL_NEEDS_PRECISION)
        return self


class _File(_Table):
    suites: Annotated[dict[Name, Suite], Field(min_length=1)]


@dataclass(frozen=True)
class Config:
    root: Path
    """Relative paths start here."""
    suites: dict[str, Suite]
    file: Path | None = None
    """None for a suite made from flags, which has no golden."""

    def golden_path(self, suite: str) -> Path | None:
        return self.root / "golden" / f"{suite}.json" if self.file else None


def load_config(file: Path) -> Config:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise CannotCheckError(
            f"{file}: not found. Write one with `equiv init --model M --clips C`, or give --config FILE."
        ) from None
    except (OSError, UnicodeError) as error:
        raise CannotCheckError(f"{file}: cannot be read as UTF-8 text: {error}") from None
    except RecursionError:
        raise CannotCheckError(f"{file}: its brackets are nested too deeply to be read.") from None
    except tomllib.TOMLDecodeError as error:
        raise CannotCheckError(
            f"{file}: is not valid TOML: {error}. Text needs quotes, and a path with backslashes single ones."
        ) from None
    return Config(file.absolute().parent, _validate(table, str(file)), file.absolute())


def config_from_flags(flags: Mapping[str, object], name: str | None = None) -> Config:
    model = str(flags.get("model", "")).replace("\\", "/").rstrip("/").removesuffix(".onnx")
    letters = "".join(c if c.isalnum() or c in "._" else "-" for c in model.rpartition("/")[2])
    name = name or letters.strip("._-")[:100] or "model"
    return Config(Path.cwd(), _validate({"suites": {name: dict(flags)}}, "flags"))


def _validate(table: Mapping[str, object], origin: str) -> dict[str, Suite]:
    try:
        return _File.model_validate(table).suites
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            place = [str(part) for part in problem["loc"] if part != "[key]"]
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                owners: dict[int, type[_Table]] = {1: _File, 3: Suite}
                owner = owners.get(len(place), Extra)
                message = f"unknown key{nearest(place[-1], [*owner.model_fields, *FOLDER_RUNTIMES])}"
                if place[-1] in _BELONGS_IN:
                    message = f"unknown key; it belongs in `{_BELONGS_IN[place[-1]]}`"
                if owner is Suite and isinstance(problem["input"], dict) and "model" in problem["input"]:
                    message += f'; a name with a dot needs quotes: [suites."{place[1]}.{place[2]}"]'
            elif problem["type"] == "missing":
                message = "this key is required"
            elif isinstance(problem["input"], str | int | float) and problem["type"] != "value_error":
                message += f", not {problem['input']!r}"
            problems.append(f"{origin}: {'.'.join(place)}: {message}")
        raise CannotCheckError("\n".join(problems)) from None
