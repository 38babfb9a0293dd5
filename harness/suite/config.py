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
from harness.specs import GraphRole, Precision
from harness.wording import nearest

CONFIG_NAME = "equivalence.toml"
BUILT_IN_PIPELINES = (NATIVE, "merged", "manual", "onnx")
_BUILT_IN_RUNTIMES = ("checkpoint", "configs", "external", "graphs", "offers", "rewrite")
FOLDER_RUNTIMES = [
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "runtimes")])
    if module.name not in (*_BUILT_IN_RUNTIMES, *BUILT_IN_PIPELINES) and not module.name.startswith("_")
]
"""Each is a key that names a folder, and the name of the pipeline that opens it."""


def _plain_name(name: str) -> str:
    # Names become file names and parts of test ids.
    if not (0 < len(name) <= 100 and name[0].isalnum() and all(c.isalnum() or c in "._- +" for c in name)):
        raise ValueError("a name starts with a letter or digit and holds only those, spaces and . _ - +")
    return name


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _comma_listed(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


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
    timeout: Positive | None = None
    folders: dict[str, Text] = {}
    """The keys of `FOLDER_RUNTIMES`, gathered."""

    @model_validator(mode="before")
    @classmethod
    def _gather_folders(cls, table: Any) -> Any:
        if not (isinstance(table, dict) and (folders := {key: table[key] for key in FOLDER_RUNTIMES if key in table})):
            return table
        return {key: value for key, value in table.items() if key not in folders} | {"folders": folders}

    @model_validator(mode="after")
    def _variant_needs_a_folder(self) -> Self:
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
            raise ValueError("give exactly one of `merged`, `onnx` (and/or `graphs`), `python`, `command`")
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        known = [*BUILT_IN_PIPELINES, *self.folders, *self.extra]
        if taken := set(self.extra) & {*BUILT_IN_PIPELINES, *self.folders}:
            raise ValueError(f"`extra.{taken.pop()}` has the name of a built-in pipeline: rename it")
        if taken := set(self.extra) & {"model", "adapter"}:
            raise ValueError(f"`extra.{taken.pop()}`: results list the reference's files under that name. Rename it")
        for name in self.pipelines or ():
            if name not in known:
                raise ValueError(f"unknown pipeline {name!r}{nearest(name, known)}; there are {', '.join(known)}")
        if self.precision != "fp32" and not (self.onnx or self.merged or self.folders):
            raise ValueError("`precision` describes the files of `onnx` or `merged`, and neither is given")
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
                message = f"unknown key{nearest(place[-1], list(owner.model_fields))}"
                if owner is Suite and isinstance(problem["input"], dict) and "model" in problem["input"]:
                    message += f'; a name with a dot needs quotes: [suites."{place[1]}.{place[2]}"]'
            elif problem["type"] == "missing":
                message = "this key is required"
            elif isinstance(problem["input"], str | int | float) and problem["type"] != "value_error":
                message += f", not {problem['input']!r}"
            problems.append(f"{origin}: {'.'.join(place)}: {message}")
        raise CannotCheckError("\n".join(problems)) from None
