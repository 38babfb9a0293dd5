"""Cases from lhotse's cuts: one for each cut, with the audio that lhotse would load for it."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from harness.clips import columns
from harness.clips.case import Case
from harness.clips.corpora import recipe_roots
from harness.clips.files import FileFinder
from harness.clips.tables import Row
from harness.clips.validation import Problems
from harness.errors import CannotCheckError

_SAVE = "Write its audio to a file with `cuts.save_audios(...)`."
_Channels = Annotated[list[int], BeforeValidator(lambda one: one if isinstance(one, list) else [one])]
_Text = Annotated[str, Field(min_length=0)]
"""With a constraint, pydantic also refuses half of a surrogate pair."""


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name.strip().lower(): value for name, value in given.items() if value is not None}


class _Source(_Part):
    type: str
    channels: _Channels
    source: _Text


class _Transform(_Part):
    name: str


class _Recording(_Part):
    sources: list[_Source]
    transforms: list[_Transform] = []


class _Supervision(_Part):
    start: float
    text: _Text | None = None
    language: _Text | None = None


class _Cut(_Part):
    id: _Text
    start: float = Field(ge=0)
    duration: float
    channel: _Channels = Field(min_length=1)
    supervisions: list[_Supervision] = []
    recording: _Recording


def is_lhotse(rows: list[Row]) -> bool:
    """Whether these are cuts, or the recordings that cuts are made from."""
    cells = rows[0].cells if rows else {}
    is_listed = isinstance(cells.get("supervisions", cells.get("sources")), list)
    return columns.INPUT.isdisjoint(cells) and (is_listed or str(cells.get("type")).endswith("Cut"))


def read_cuts(path: Path, rows: list[Row], problems: Problems) -> list[Case]:
    if "sources" in rows[0].cells:
        raise CannotCheckError(
            f"{path} holds lhotse's recordings, and not cuts. "
            "Make those with `lhotse cut simple -r RECORDINGS -s SUPERVISIONS cuts.jsonl.gz`."
        )
    finder = FileFinder(recipe_roots(path.parent))
    cases = []
    for row in rows:
        try:
            cases.append(_case(row, finder))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            problems.add(row.origin, f"not a cut as lhotse writes it: {place}: {problem['msg']}.")
        except ValueError as error:
            problems.add(row.origin, str(error))
    return cases


def _case(row: Row, finder: FileFinder) -> Case:
    if row.cells.get("tracks") or row.cells.get("type") == "PaddingCut":
        raise ValueError(f"a mixed or padded cut is in no one file. {_SAVE}")
    if not row.cells.get("recording"):
        raise ValueError("the cut has no recording. Every pipeline computes its own features, so it needs the audio.")
    cut = _Cut.model_validate(row.cells)
    source = _source(cut)
    spoken = sorted(cut.supervisions, key=lambda supervision: supervision.start)
    texts = [supervision.text for supervision in spoken if supervision.text is not None]
    languages = {supervision.language.lower() for supervision in spoken if supervision.language}
    is_whole = set(cut.channel) == set(source.channels)
    return Case(
        id=cut.id,
        kind="audio",
        origin=row.origin,
        path=finder.find(source.source),
        offset=cut.start,
        duration=cut.duration,
        reference_text=" ".join(filter(None, texts)) if texts and len(texts) == len(spoken) else None,
        language=languages.pop() if len(languages) == 1 else None,
        channels=None if is_whole else tuple(map(source.channels.index, cut.channel)),
    )


def _source(cut: _Cut) -> _Source:
    # Every clip is resampled to the model's rate anyway.
    if changes := [transform.name for transform in cut.recording.transforms if transform.name != "Resample"]:
        raise ValueError(f"lhotse would apply {changes[0]} to this cut as it loads it. {_SAVE}")
    source = next((one for one in cut.recording.sources if set(cut.channel) <= set(one.channels)), None)
    if not source:
        raise ValueError(f"no one file of the recording has the channels {cut.channel}. {_SAVE}")
    if source.type != "file":
        raise ValueError(f'a source of type "{source.type}" is never run or fetched. {_SAVE}')
    return source
