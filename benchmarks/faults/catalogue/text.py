"""Faults between the tokens and the text."""

from benchmarks.faults import edits
from benchmarks.faults.boards import install_app
from benchmarks.faults.subjects import CTC, GRANITE, MARIAN, MOONSHINE, RECORDER
from benchmarks.faults.trial import Bench, Kind
from devkit.projects import edited_json

fault = Kind("detokenising")


@fault(MOONSHINE, "text", says="in 2 entries")
def two_vocabulary_entries_swapped(bench: Bench) -> None:
    with edited_json(bench.onnx / "tokenizer.json") as tokenizer:
        edits.swap(tokenizer["model"]["vocab"], "X", "Z")


@fault(CTC, "text")
def two_letters_swapped(bench: Bench) -> None:
    with edited_json(bench.onnx / "vocab.json") as vocabulary:
        edits.swap(vocabulary, "є", "і")


@fault(MARIAN, "text")
def letter_dropped_as_special(bench: Bench) -> None:
    with edited_json(bench.onnx / "tokenizer_config.json") as config:
        config["extra_special_tokens"] = ["y"]


@fault(RECORDER, "text")
def runtime_loses_double_letters(bench: Bench) -> None:
    edits.replace_text(install_app(bench), "groupby(labels)", "groupby(labels[labels > 0])")


@fault(GRANITE, "text", says="no chat template")
def chat_template_lost(bench: Bench) -> None:
    (bench.merged / "chat_template.jinja").unlink()


@fault(MARIAN, "text", says="not in use")
def token_past_the_embedding_table(bench: Bench) -> None:
    with edited_json(bench.merged / "vocab.json") as vocabulary:
        vocabulary["▁nuevo"] = len(vocabulary)
