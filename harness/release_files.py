"""What `equiv accept` and `equiv compare` read: stored results, and the audio that those had no room for."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from harness.clips.audio import PREVIEW_RATE, load_audio, make_preview
from harness.errors import CannotCheckError
from harness.files import sha256
from harness.report.releases import Comparison, SuiteComparison
from harness.report.releases_view import MAX_CLIPS_ON_THE_PAGE
from harness.results import Preview, Results, SuiteResult
from harness.suite.config import load_config
from harness.suite.inventory import input_digests
from harness.suite.plan import cases_of

_ADDED_SECONDS = 1200


def results_file(path: Path) -> Path:
    return path / "results.json" if path.is_dir() else path


def read_results(path: Path) -> Results:
    """Of a run that checked something, from its results.json or its folder."""
    file = results_file(path)
    try:
        results = Results.model_validate_json(file.read_text("utf-8-sig"))
    except OSError as error:
        raise CannotCheckError(f"{file}: {error.strerror}. Give the results.json of a finished run.") from None
    except (ValidationError, UnicodeError):
        raise CannotCheckError(
            f"{file}: is not a results.json that this version reads. Give that file, or its folder."
        ) from None
    if not results.suites:
        raise CannotCheckError(f"{file}: is of a run that checked nothing: {results.error}")
    return results


def missing_previews(comparison: Comparison, config_file: Path) -> dict[tuple[str, str], Preview]:
    """By suite and clip. Results hold only some minutes of audio, chosen before it was known which clips changed."""
    previews = {}
    for suite in comparison.suites:
        result = comparison.new.suites[suite.name]
        # A run without any audio was told to leave it out.
        if any(info.preview for info in result.cases.values()):
            # The clips need not be here. The page says which have no audio.
            with suppress(CannotCheckError):
                for case, preview in _previews(suite, result, config_file, _ADDED_SECONDS / len(comparison.suites)):
                    previews[suite.name, case] = preview
    return previews


def _previews(
    suite: SuiteComparison, result: SuiteResult, config_file: Path, budget: float
) -> Iterator[tuple[str, Preview]]:
    wanted = set()
    for clip in suite.changed[:MAX_CLIPS_ON_THE_PAGE]:
        if not clip.info.preview and clip.info.seconds and clip.info.seconds <= budget:
            budget -= clip.info.seconds
            wanted.add(clip.id)
    if not (wanted and result.golden):
        return
    config = load_config(config_file)
    cases = [case for case in cases_of(config, suite.name) if case.id in wanted] if suite.name in config.suites else []
    digests = input_digests(cases, sha256)
    for case in cases:
        if digests[case.id].startswith(result.golden.cases[case.id].input):
            yield case.id, make_preview(load_audio(case, PREVIEW_RATE), PREVIEW_RATE)
