"""Findings and the verdict as plain text."""

from harness.report import phrases
from harness.results import Finding, Results, SuiteResult


def format_finding(finding: Finding) -> str:
    cause, *evidence = _lines(finding.message)
    if reach := phrases.reach(finding):
        evidence.append(reach)
    if finding.follows:
        evidence.append(f"follows from {finding.follows}")
    return _paragraph(f"FAILED {phrases.location(finding)}: {cause}", evidence)


def format_error(error: str) -> str:
    cause, *details = _lines(error)
    return _paragraph(f"ERROR {cause}", details)


def format_summary(results: Results) -> str:
    """A table for each suite, any errors, and the verdict on the last line."""
    suites = [_suite(name, suite) for name, suite in results.suites.items() if suite.pipelines or suite.notes]
    return "\n\n".join([*suites, *map(format_error, phrases.errors(results)), _verdict(results)])


def _lines(text: str) -> list[str]:
    return text.rstrip("\n").split("\n")


def _paragraph(heading: str, body: list[str]) -> str:
    return "\n".join(phrases.printable(line) for line in [heading, *(f"  {line}" for line in body)])


def _suite(name: str, suite: SuiteResult) -> str:
    heading = f"{name} ({suite.model})" if suite.model and suite.model != name else name
    rows = [phrases.pipeline_row(phrases.printable(key), value) for key, value in suite.pipelines.items()]
    table = _aligned([list(phrases.PIPELINE_COLUMNS), *rows]) if rows else []
    return _paragraph(heading, table + [line for note in suite.notes for line in _lines(f"note: {note}")])


def _aligned(rows: list[list[str]]) -> list[str]:
    """Name and verdict flush left, numbers flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    ]


def _verdict(results: Results) -> str:
    line = phrases.VERDICT_TITLES[results.verdict].upper()
    if phrases.is_partial(results):
        line += " (partial run)"
    if omissions := phrases.not_checked(results):
        line += f"; not checked: {'; '.join(omissions)}"
    return phrases.printable(line)
