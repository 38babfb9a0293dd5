"""What `native` says now against what was recorded."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from harness.judge.criterion import ACCEPT_TIES
from harness.judge.wer import Counts, Scorer, total, wer_finding
from harness.results import NATIVE, Code, Finding, Golden, GoldenCase, WordErrors
from harness.trace import Trace
from harness.wording import count, names, side_by_side

DIGEST_LENGTH = 16
UPDATE = "`equiv check --update` or `pytest -m equivalence --equiv-update`"


def golden_case(
    trace: Trace,
    digest: str,
    reference_text: str | None,
    language: str | None,
    errors: WordErrors | None,
    with_segments: bool,
) -> GoldenCase:
    ties, offset = [], 0
    for window in trace.windows:
        # The golden holds the prompt of the first window only.
        ties += [(offset + place, token) for place, token in window.ties if place >= 0 or not offset]
        offset += len(window.tokens)
    audio_tokens = [window.audio_tokens for window in trace.windows if window.audio_tokens is not None]
    return GoldenCase(
        text=trace.text,
        reference_text=reference_text,
        word_errors=errors,
        language=language,
        input=digest[:DIGEST_LENGTH],
        stop=trace.stop,
        prompt=trace.windows[0].prompt,
        audio_tokens=sum(audio_tokens) if audio_tokens else None,
        tokens=trace.tokens,
        ties=ties,
        segments=trace.segments if with_segments else [],
        long_form=True if trace.transcript and trace.transcript.is_long else None,
    )


def is_recorded_tie(old: GoldenCase, new: GoldenCase) -> bool:
    """The first token that differs is the runner-up that was recorded there, and it is still a close call."""
    if old.input != new.input or len(old.prompt) != len(new.prompt):
        return False
    pairs = enumerate(zip_longest(old.prompt + old.tokens, new.prompt + new.tokens), start=-len(old.prompt))
    place, was, now = next(((place, a, b) for place, (a, b) in pairs if a != b), (None, None, None))
    return (place, now) in old.ties and (place, was) in new.ties


def _was_cut_into_equal_parts(old: GoldenCase, new: GoldenCase) -> bool:
    """As version 0.1.1 did with Whisper's long clips."""
    return bool(new.long_form and not old.long_form and old.input == new.input)


def comparable_errors(old: Golden, new: Golden, scorer: Scorer, allow_ties: bool) -> Counts:
    """The golden's word errors for the clips whose audio and reference text are unchanged."""
    counts = {}
    for case, now in new.cases.items():
        was = old.cases.get(case)
        if not was or now.reference_text is None or (was.input, was.reference_text) != (now.input, now.reference_text):
            continue
        if not (_was_cut_into_equal_parts(was, now) or (allow_ties and is_recorded_tie(was, now))):
            recounted = scorer.count(now.reference_text, was.text)
            stored = was.word_errors if old.normaliser == new.normaliser else None
            # They differ only in a golden that was edited by hand, which must not make room for errors.
            counts[case] = min(stored or recounted, recounted, key=lambda errors: errors.errors)
    return counts


def wer_change(scorer: Scorer, old: Golden, new: Golden) -> list[str]:
    """A line with the golden's WER and native's now, if a text differs on the clips that can be compared."""
    before = comparable_errors(old, new, scorer, allow_ties=False)
    if all(old.cases[case].text == new.cases[case].text for case in before):
        return []
    was, now = total(before.values()), total(new.cases[case].word_errors or before[case] for case in before)
    return [
        f"WER was {was.rate:.2%} in the golden and is {now.rate:.2%} now "
        f"({was.errors} to {now.errors} errors in {count(len(before), 'case')})."
    ]


def case_change(old: GoldenCase | None, new: GoldenCase, same_normaliser: bool) -> list[str]:
    """What differs, as the lines of a message."""
    if old is None:
        return ["this case is not in the golden"]
    why = [
        f"its {label} has changed since it was recorded"
        for label, name in (("input", "input"), ("language", "language"), ("human transcript", "reference_text"))
        if getattr(old, name) != getattr(new, name)
    ]
    if old.text != new.text:
        return ["native's text differs from the golden", *side_by_side({"golden": old.text, NATIVE: new.text}), *why]
    if old.segments and new.segments and old.segments != new.segments:
        pair = next(pair for pair in zip_longest(old.segments, new.segments) if pair[0] != pair[1])
        shown = [f"{one.start} to {one.end} s: {one.text}" if one else "" for one in pair]
        return ["native's segments differ from the golden", *side_by_side({"golden": shown[0], NATIVE: shown[1]}), *why]
    for name in ("tokens", "stop", "prompt", "audio_tokens"):
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            return [
                f"native differs from the golden in `{name}`",
                *side_by_side({"golden": str(was), NATIVE: str(now)}),
                *why,
            ]
    if old.reference_text != new.reference_text or (same_normaliser and old.word_errors != new.word_errors):
        return ["the golden's human transcript or word errors are out of date", *why]
    return []


def suite_changes(old: Golden, new: Golden) -> list[str]:
    sides: list[Mapping[str, object]] = [
        golden.model | golden.settings | {"normaliser": golden.normaliser} for golden in (old, new)
    ]
    return [name for name in {**sides[0], **sides[1]} if sides[0].get(name) != sides[1].get(name)]


def golden_findings(
    old: Golden | None, new: Golden, all_cases: set[str], allow_ties: bool, wer: Sequence[str] = ()
) -> tuple[list[Finding], dict[str, str]]:
    """The findings, and a message for each case that differs."""

    def finding(code: Code, lines: list[str], cases: list[str]) -> Finding:
        case = cases[0] if cases else None
        return Finding(
            code=code,
            pipeline=NATIVE,
            case=case,
            cases=cases,
            stage="golden",
            message="\n".join(lines),
            tie=code == "tie",
        )

    if old is None:
        return [
            finding("golden-missing", ["this suite has no golden", f"Record one with {UPDATE}, and commit it."], [])
        ], {}
    changes = {
        case: case_change(old.cases.get(case), now, old.normaliser == new.normaliser) for case, now in new.cases.items()
    }
    moved = [case for case, lines in changes.items() if lines]
    recut = [
        case for case in moved if case in old.cases and _was_cut_into_equal_parts(old.cases[case], new.cases[case])
    ]
    ties = [case for case in moved if case in old.cases and is_recorded_tie(old.cases[case], new.cases[case])]
    added = [case for case in moved if case not in old.cases]
    others = sorted(set(moved) - {*ties, *recut, *added})
    findings = []
    if added:
        headline = f"the golden lacks {count(len(added), 'case')} of the suite: {names(added, 8)}"
        findings.append(finding("case-added", [headline, f"Record the suite again with {UPDATE}."], added))
    if recut:
        headline = (
            "the golden's clips over 30 s were cut into equal parts, and are now decoded as stock generate() does"
        )
        findings.append(finding("long-form-changed", [headline, f"Record them once more with {UPDATE}."], recut))
    if others:
        lines = [*changes[others[0]], *wer]
        if changed := suite_changes(old, new):
            lines.append(f"Changed since the golden was recorded: {', '.join(changed)}.")
        elif software := [name for name, value in old.environment.items() if new.environment.get(name) != value]:
            lines.append(f"Model and settings are as recorded; {', '.join(software)} differ from then.")
        findings.append(finding("golden-differs", [*lines, f"If that is meant, record it with {UPDATE}."], others))
    if ties and not allow_ties:
        lines = ["a tie that the golden records has flipped", *changes[ties[0]][1:], ACCEPT_TIES]
        findings.append(finding("tie", lines, ties))
    if gone := sorted(set(old.cases) - all_cases):
        headline = f"the suite no longer has {len(gone)} of the golden's cases: {names(gone, 8)}"
        findings.append(
            finding("case-removed", [headline, f"Put them back, or record without them with {UPDATE}."], gone)
        )
    return findings, {case: "\n".join(changes[case]) for case in (others + recut + added if allow_ties else moved)}


def regression(scorer: Scorer, old: Golden, new: Golden, allow_ties: bool) -> list[Finding]:
    now = {case: entry.word_errors for case, entry in new.cases.items() if entry.word_errors}
    groups = scorer.increases(comparable_errors(old, new, scorer, allow_ties), now)
    advice = "To record it all the same, add --accept-regression (for pytest, --equiv-accept-regression)."
    return wer_finding("wer-regression", NATIVE, "WER has risen since the golden was recorded", groups, advice)


def is_recordable(finding: Finding, accept_regression: bool) -> bool:
    """Whether a new golden would settle it."""
    return finding.stage == "golden" or (accept_regression and finding.code == "wer-regression")
