"""A comparison of two releases as terminal text, and as one HTML page that needs no server and runs no script."""

from harness.report import phrases
from harness.report.html import TEMPLATES, joined_assets
from harness.report.releases import Comparison, Difference, Note, SuiteComparison, WerChange
from harness.report.terminal import aligned, format_error, paragraph
from harness.report.word_diff import exact_diff
from harness.results import Verdict
from harness.wording import count, names, printable, side_by_side

PAGE = "compare.html"
MAX_CLIPS_ON_THE_PAGE = 1000
"""Of each suite."""
_CLIPS_IN_THE_TERMINAL = 3
_DIFFERENCES_IN_THE_TERMINAL = 20
_TITLES: dict[Verdict, str] = {"pass": "No worse", "fail": "Worse", "error": "Could not be compared"}
_COLUMNS = ("pipeline", "language", "clips", "old WER", "new WER", "change", "95% interval", "no worse")


def _title(comparison: Comparison) -> str:
    rose = any(row.new.errors > row.old.errors for suite in comparison.suites for row in suite.wer)
    title = "Within the limit" if comparison.verdict == "pass" and rose else _TITLES[comparison.verdict]
    return f"{title}, but it fails its own check" if _is_unfit(comparison) else title


def _is_unfit(comparison: Comparison) -> bool:
    """An equal WER must not read as leave to ship a release that the gate has failed."""
    return comparison.verdict == "pass" and comparison.new.verdict == "fail"


def _cause(comparison: Comparison) -> str:
    """The reason for the verdict, in a sentence or two."""
    points = f"{100 * comparison.allowed:g}"
    limit = f"{points} point{'' if points == '1' else 's'} (--max-wer-increase {comparison.allowed:g})"
    rows = [(suite, row) for suite in comparison.suites for row in suite.wer]
    if over := [(suite, row) for suite, row in rows if row.is_over_limit]:
        suite, row = max(over, key=lambda pair: pair[1].new.rate - pair[1].old.rate)
        where = " / ".join(filter(None, [suite.name, row.pipeline, row.language]))
        rates = f"from {phrases.percent(row.old.rate)} to {phrases.percent(row.new.rate)}"
        rule = f"It may rise by {limit}." if comparison.allowed else "No rise is allowed."
        return f"WER rose most in {where}, {rates}. {rule}"
    if comparison.errors:
        return comparison.errors[0].partition("\n")[0]
    clips = sum(max((row.clips for row in suite.wer), default=0) for suite in comparison.suites)
    how = f"rose by no more than {limit} in any" if comparison.allowed else "rose in no"
    pipelines = ", ".join(dict.fromkeys(row.pipeline for _, row in rows))
    return f"On the {count(clips, 'clip')} compared, WER {how} pipeline or language. Compared: {pipelines}."


def _cells(row: WerChange) -> list[str]:
    """Under `_COLUMNS`."""
    return [
        row.pipeline,
        row.language or "all",
        f"{row.clips:,}",
        phrases.percent(row.old.rate),
        phrases.percent(row.new.rate),
        phrases.points(row.new.rate - row.old.rate),
        phrases.interval(row.interval),
        # Rounded down, so that 100% means every clip.
        f"{1000 * row.no_worse // row.clips / 10:g}%",
    ]


def _rows(suite: SuiteComparison) -> list[WerChange]:
    """Without the row of a language that all the clips are in, which would repeat the one above."""
    clips = {row.pipeline: row.clips for row in suite.wer if not row.language}
    return [row for row in suite.wer if not row.language or row.clips < clips[row.pipeline]]


def format_comparison(comparison: Comparison, page: str) -> str:
    blocks = [_suite(suite) for suite in comparison.suites]
    if comparison.software:
        blocks.append(paragraph("Software", list(map(_difference, comparison.software))))
    if comparison.notes:
        blocks.append("\n".join(printable(_note(note)) for note in comparison.notes))
    blocks += map(format_error, comparison.errors)
    verdict = _title(comparison).upper() + ("" if comparison.verdict == "error" else f": {_cause(comparison)}")
    return "\n\n".join([*blocks, f"Report: {printable(page)}\n{printable(verdict)}"])


def _suite(suite: SuiteComparison) -> str:
    rows = [[*map(printable, _cells(row)), "WORSE" if row.is_over_limit else ""] for row in _rows(suite)]
    lines = [line.rstrip() for line in aligned([[*_COLUMNS, ""], *rows], word_columns=2)] if rows else []
    lines.append(f"The transcript changed in {count(len(suite.changed), 'clip')}.")
    for clip in suite.changed[:_CLIPS_IN_THE_TERMINAL]:
        pipelines, outcome = clip.changes[0]
        errors = f": {outcome.errors[0].errors} to {count(outcome.errors[1].errors, 'error')}" if outcome.errors else ""
        lines.append(f"  {clip.id} ({', '.join(pipelines)}){errors}")
        lines += [f"    {line}" for line in side_by_side({"old": outcome.old_text, "new": outcome.new_text or ""})]
    differences = list(map(_difference, suite.differences)) or ["No file or setting changed."]
    lines += differences[:_DIFFERENCES_IN_THE_TERMINAL]
    if further := differences[_DIFFERENCES_IN_THE_TERMINAL:]:
        lines.append(f"The page lists {count(len(further), 'more change')}.")
    return paragraph(suite.title, [*lines, *map(_note, suite.notes)])


def _difference(one: Difference) -> str:
    if one.kind == "file":
        return f"file {one.name}: {'added' if one.old is None else 'removed' if one.new is None else 'changed'}"
    before, after = ("(not set)" if value is None else value for value in (one.old, one.new))
    return f"{'setting ' if one.kind == 'setting' else ''}{one.name}: {before} -> {after}"


def _note(note: Note) -> str:
    return f"{note.text}: {names(note.names, 8)}" if note.names else note.text


def render_comparison(comparison: Comparison, old_name: str, new_name: str) -> str:
    return TEMPLATES.get_template("releases.html").render(
        comparison=comparison,
        sides=[("Old", old_name, comparison.old), ("New", new_name, comparison.new)],
        title=_title(comparison),
        tone="error" if _is_unfit(comparison) else comparison.verdict,
        cause=_cause(comparison),
        columns=_COLUMNS,
        rows=_rows,
        cells=_cells,
        most_clips=MAX_CLIPS_ON_THE_PAGE,
        exact_diff=exact_diff,
        count=count,
        style=joined_assets(("theme.css", "releases.css")),
    )
