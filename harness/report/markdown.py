"""A short summary for a pull request or a CI job page.

Text from a run appears only inside code spans and fences, where markup, links and mentions are inert.
"""

import re
from collections.abc import Iterator

from harness.report import phrases, scope
from harness.report.terminal import format_error, format_finding
from harness.results import Results, SuiteResult, Verdict
from harness.wording import count, printable

MAX_CHARACTERS = 15_000
"""Within GitHub's 65,536 for a comment, even counted as bytes."""
MAX_FINDINGS = 5
MAX_LINES = 12
MAX_LINE_LENGTH = 240

_ICONS: dict[Verdict, str] = {"pass": "✅", "fail": "❌", "error": "⚠️"}


def render_markdown(results: Results) -> str:
    summary = ""
    for block in _blocks(results):
        if len(summary) + len(block) > MAX_CHARACTERS:
            return f"{summary}The rest is in the HTML report.\n"
        summary += f"{block}\n\n"
    return summary.removesuffix("\n")


def _blocks(results: Results) -> Iterator[str]:
    """Most important first, since the end may be cut."""
    partial = " (partial run)" if phrases.is_partial(results) else ""
    using = f", using {_code(conditions)}" if (conditions := phrases.conditions(results)) else ""
    yield f"## {_ICONS[results.verdict]} {phrases.VERDICT_TITLES[results.verdict]}{partial}{using}"
    if results.verdict == "pass":
        yield phrases.cause(results)
    if entries := scope.not_checked(results):
        yield f"Not checked:\n\n{_bullets(entries)}"
    for error in phrases.errors(results):
        yield _fenced(format_error(error))
    for finding in results.findings[:MAX_FINDINGS]:
        yield _fenced(format_finding(finding))
    if further := results.findings[MAX_FINDINGS:]:
        yield f"The HTML report has {count(len(further), 'more finding')}."
    for name, suite in results.suites.items():
        if suite.pipelines:
            yield f"### {_code(name)}\n\n{_table(suite)}"
        if suite.notes:
            yield _bullets(suite.notes)


def _table(suite: SuiteResult) -> str:
    # A bar ends a cell even inside a code span, and renderers disagree on how to escape one.
    rows = [phrases.pipeline_row(_code(name.replace("|", "¦")), each, suite) for name, each in suite.pipelines.items()]
    titles = list(phrases.PIPELINE_COLUMNS)
    if phrases.has_chrf(suite):
        after_wer = titles.index("WER") + 1
        titles.insert(after_wer, "chrF")
        for row, pipeline in zip(rows, suite.pipelines.values(), strict=True):
            row.insert(after_wer, phrases.score(pipeline.chrf))
    alignment = [":--" if i < phrases.WORD_COLUMNS else "--:" for i in range(len(titles))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, alignment, *rows])


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {_code(item)}" for item in _first_lines(items))


def _code(text: str) -> str:
    text = _clipped(printable(text))
    ticks = _backticks_outnumbering(text)
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"`{text}`"


def _fenced(text: str) -> str:
    text = "\n".join(map(_clipped, _first_lines(text.split("\n"))))
    fence = _backticks_outnumbering(text).ljust(3, "`")
    return f"{fence}text\n{text}\n{fence}"


def _backticks_outnumbering(text: str) -> str:
    return "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)


def _first_lines(lines: list[str]) -> list[str]:
    if len(lines) <= MAX_LINES:
        return lines
    return [*lines[: MAX_LINES - 1], f"… and {len(lines) - MAX_LINES + 1} more"]


def _clipped(line: str) -> str:
    return line if len(line) <= MAX_LINE_LENGTH else f"{line[: MAX_LINE_LENGTH - 1]}…"
