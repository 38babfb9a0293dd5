"""Findings and the verdict as plain text."""

from harness.report import phrases
from harness.results import Finding, Results, SuiteResult
from harness.wording import printable


def format_finding(finding: Finding) -> str:
    cause, *observations = _lines(finding.message)
    if others := phrases.also_failing(finding):
        observations.append(others)
    if finding.follows:
        observations.append(f"follows from {finding.follows}")
    return paragraph(f"FAILED {phrases.location(finding)}: {cause}", observations)


def format_error(error: str) -> str:
    cause, *details = _lines(error)
    return paragraph(f"ERROR {cause}", details)


def format_summary(results: Results) -> str:
    """A table for each suite, any errors, then the verdict and what was not checked."""
    suites = [_suite(name, suite) for name, suite in results.suites.items() if suite.pipelines or suite.notes]
    return "\n\n".join([*suites, *map(format_error, phrases.errors(results)), _verdict(results)])


def _lines(text: str) -> list[str]:
    return text.rstrip("\n").split("\n")


def paragraph(heading: str, body: list[str]) -> str:
    return "\n".join(printable(line) for line in [heading, *(f"  {line}" for line in body)])


def _suite(name: str, suite: SuiteResult) -> str:
    heading = f"{name} ({suite.model})" if suite.model and suite.model != name else name
    rows = [phrases.pipeline_row(printable(key), value, suite) for key, value in suite.pipelines.items()]
    table = aligned([list(phrases.PIPELINE_COLUMNS), *rows]) if rows else []
    return paragraph(heading, table + [line for note in suite.notes for line in _lines(f"note: {note}")])


def aligned(rows: list[list[str]], word_columns: int = phrases.WORD_COLUMNS) -> list[str]:
    """Words flush left, numbers flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i < word_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    ]


def _verdict(results: Results) -> str:
    line = phrases.VERDICT_TITLES[results.verdict].upper()
    if phrases.is_partial(results):
        line += " (partial run)"
    if conditions := phrases.conditions(results):
        line += f", using {conditions}"
    if entries := phrases.not_checked(results):
        return f"{printable(line)}\n{paragraph('Not checked:', [f'- {entry}' for entry in entries])}"
    return printable(line)
