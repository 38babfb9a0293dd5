"""Outcomes as Markdown, and whether they meet the benchmark's bar."""

from collections.abc import Sequence

from benchmarks.faults.running import Outcome
from benchmarks.tables import header, row

_LEAST_LOCATED = 0.95


def _answer(outcome: Outcome, condition: object) -> str:
    return "ERROR" if outcome.error else "yes" if condition else "no"


class Score:
    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self._faults = [outcome for outcome in outcomes if outcome.trial.stage]
        self._harmless = [outcome for outcome in outcomes if not outcome.trial.stage]
        self._caught = sum(bool(outcome.findings) for outcome in self._faults)
        self._located = sum(outcome.is_right for outcome in self._faults)
        self._alarms = sum(not outcome.is_right for outcome in self._harmless)

    @property
    def holds(self) -> bool:
        faults = len(self._faults)
        return self._caught == faults and self._located >= _LEAST_LOCATED * faults and not self._alarms

    def totals(self) -> str:
        return (
            f"{len(self._faults)} faults: {self._caught} caught, {self._located} at the right stage; "
            f"transcripts alone catch {sum(outcome.shows_in_text for outcome in self._faults)}. "
            f"{len(self._harmless)} harmless changes: {self._alarms} false alarms."
        )

    def tables(self) -> str:
        lines = [header("Fault", "Kind", "Caught", "Expected", "Located", "Transcripts alone")]
        for one in self._faults:
            located = one.located if one.is_right else f"**{one.located}**"
            caught, in_text = _answer(one, one.findings), _answer(one, one.shows_in_text)
            lines.append(row(one.trial.name, one.trial.kind, caught, one.trial.stage, located, in_text))
        lines += ["", header("Harmless change", "Alarm")]
        return "\n".join(lines + [row(one.trial.name, _answer(one, one.findings)) for one in self._harmless])
