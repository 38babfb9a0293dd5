import subprocess
import sys
import time
import unicodedata

import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.clips.case import Case
from harness.judge.normalise import normalise, normaliser_name, units
from harness.judge.wer import Scorer, count_errors, paired_interval, total
from harness.results import WordErrors
from harness.trace import Trace, Window

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
texts = st.text("abAB éñßİ\u0301कीि你好ー가'’.,-\u200b\u200d\n<>", max_size=30) | st.text(max_size=20)


def errors(reference: str, hypothesis: str) -> int:
    return count_errors(reference=reference, hypothesis=hypothesis).errors


def test_each_kind_of_error_is_counted():
    counts = count_errors(reference="a b c d e f g", hypothesis="x b c e f g h")
    assert counts == WordErrors(substitutions=1, deletions=1, insertions=1, words=7)


def test_combining_marks_tell_words_apart():
    counts = count_errors(reference="किताब की दिन", hypothesis="कुताब का दान")
    assert counts == WordErrors(substitutions=3, words=3)


def test_empty_texts_count_as_insertions_and_deletions():
    assert count_errors(reference="", hypothesis="thank you") == WordErrors(insertions=2)
    assert count_errors(reference="thank you", hypothesis="") == WordErrors(deletions=2, words=2)
    assert count_errors(reference="...", hypothesis="") == WordErrors()


def test_unspaced_scripts_are_scored_by_character():
    counts = count_errors(reference="今天天气很好。", hypothesis="今天天汽很好")
    assert counts == WordErrors(substitutions=1, words=6)


def test_wer_is_total_errors_over_total_words():
    short = count_errors(reference="yes", hypothesis="no")
    long = count_errors(reference="a b c d e f g h i", hypothesis="a b c d e f g h i")
    assert total(iter([short, long])).rate == 0.1
    assert total([]) == WordErrors()


def test_basic_has_no_number_rules_and_names_carry_a_version():
    assert normalise("Thirty six, C O 2") == "thirty six c o 2"
    assert normaliser_name("basic") == "basic-1"
    assert normaliser_name("whisper-english").removeprefix("whisper-english-")[0].isdigit()


def test_reference_and_hypothesis_cannot_be_swapped_by_position():
    with pytest.raises(TypeError):
        count_errors("a b c", "a")
    assert count_errors(reference="a b c", hypothesis="a").words == 3


def test_spaces_count_in_neither_the_errors_nor_the_length_of_unspaced_text():
    counts = count_errors(reference="今天 天气 很好", hypothesis="今 天天气很")
    assert counts == WordErrors(deletions=1, words=6)


def test_reference_text_is_neither_collapsed_nor_given_an_end_token():
    assert count_errors(reference="CARRY ON ON", hypothesis="CARY ON ON") == WordErrors(substitutions=1, words=3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("“Hello,  World!”", "hello world"),
        ("We’ll re-enter 'now'", "we'll re enter now"),
        ("a<UNK>b <unk>.", "a <unk> b <unk>"),
        ("NÃO É", "não é"),
        ("İSTANBUL Straße ＡＢ", "istanbul strasse ab"),
        ("\u200fsoft\u00adware\u00a0a\u200bb", "software a b"),
    ],
)
def test_basic_normaliser(text, expected):
    assert normalise(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("我用iPhone 15拍", ["我", "用", "iPhone", "15", "拍"]),
        ("コーヒーを", ["コ", "ー", "ヒ", "ー", "を"]),
        ("ดีมาก", ["ดี", "ม", "า", "ก"]),
        ("안녕 하세요 <unk>", ["안녕", "하세요", "<unk>"]),
    ],
)
def test_units(text, expected):
    assert units(text) == expected


def test_whisper_english_equates_spellings_and_numbers():
    pair = {"reference": "Mr. Grey won't colour thirty six", "hypothesis": "mister gray will not color 36"}
    assert count_errors(**pair, normaliser="whisper-english").errors == 0
    assert count_errors(**pair).errors > 0


@quick
@given(texts)
def test_composed_and_decomposed_text_are_alike(text):
    assert errors(unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)) == 0


@quick
@given(texts)
def test_units_lose_nothing_but_spaces(text):
    normalised = normalise(text)
    assert "".join(units(normalised)) == normalised.replace(" ", "")


@quick
@given(texts, texts, texts)
def test_errors_are_a_distance(first, second, third):
    assert errors(first, second) == errors(second, first)
    assert errors(first, third) <= errors(first, second) + errors(second, third)


@quick
@given(texts, texts)
def test_counts_add_up_to_both_lengths(reference, hypothesis):
    counts = count_errors(reference=reference, hypothesis=hypothesis)
    assert counts.words - counts.deletions + counts.insertions == len(units(normalise(hypothesis)))


def test_interval_is_zero_without_change():
    clips = [WordErrors(substitutions=2, words=9)] * 5
    assert paired_interval(clips, clips) == paired_interval([], []) == (0, 0)


def test_interval_needs_pairs():
    with pytest.raises(ValueError, match="zip"):
        paired_interval([WordErrors(words=3)], [])


def test_interval_is_seeded_quick_and_agrees_with_resampling_clips():
    random = np.random.default_rng(1)
    words, old, added = random.integers(5, 40, 3000), random.integers(0, 4, 3000), random.integers(0, 2, 3000)
    before = [WordErrors(substitutions=int(e), words=int(n)) for e, n in zip(old, words, strict=True)]
    after = [clip.model_copy(update={"insertions": int(e)}) for clip, e in zip(before, added, strict=True)]
    drawn = random.integers(0, 3000, (1000, 3000))
    expected = np.percentile(added[drawn].sum(axis=1) / words[drawn].sum(axis=1), [2.5, 97.5])

    started = time.process_time()
    interval = paired_interval(before, after)

    assert time.process_time() - started < 0.5
    assert interval == pytest.approx(expected, abs=2e-4)
    assert interval == paired_interval(before[::-1], after[::-1])


def test_scoring_imports_no_model_library():
    code = (
        "import sys; from harness.judge.wer import count_errors;"
        "count_errors(reference='a', hypothesis='b', normaliser='whisper-english');"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_chrf_is_sacrebleus_over_the_cases_that_have_a_reference():
    references = {"a": "The cat sat on the mat.", "b": "It rained.", "c": None}
    scorer = Scorer([Case(name, "text", name, reference_text=text) for name, text in references.items()], "basic")
    said = {"a": "the cat sat on a mat", "b": "It rained.", "c": "Anything."}
    traces = {name: Trace(windows=[Window(text=text)]) for name, text in said.items()}
    expected = sacrebleu.corpus_chrf([said["a"], said["b"]], [[references["a"], references["b"]]]).score

    assert 40 < scorer.chrf(traces) == expected < 100
    assert scorer.chrf({"b": traces["b"]}) == 100
    assert scorer.chrf({"c": traces["c"]}) is None
