"""Faults in the prompt, the logit rules and the stop rule."""

from benchmarks.faults import edits
from benchmarks.faults.subjects import GRANITE, MARIAN, MOONSHINE, QWEN, WHISPER
from benchmarks.faults.trial import Bench, Kind
from devkit.projects import edited_json

fault = Kind("prompt and rules")


@fault(WHISPER, "rules", says="suppress_tokens lacks 50254")
def one_id_not_suppressed(bench: Bench) -> None:
    with edited_json(bench.onnx / "generation_config.json") as config:
        config["suppress_tokens"].remove(50254)


@fault(WHISPER, "prompt")
def unused_languages_swapped(bench: Bench) -> None:
    with edited_json(bench.onnx / "generation_config.json") as config:
        edits.swap(config["lang_to_id"], "<|de|>", "<|nl|>")


@fault(GRANITE, "rules", says="eos_token_id adds 3")
def extra_stop_id(bench: Bench) -> None:
    edits.set_generation(bench.onnx, eos_token_id=[0, 3])


@fault(QWEN, "rules", says="eos_token_id lacks 0")
def second_stop_id_lost(bench: Bench) -> None:
    edits.set_generation(bench.merged, eos_token_id=448)


@fault(MOONSHINE, "rules", says="length limit")
def length_limit_halved(bench: Bench) -> None:
    edits.set_generation(bench.onnx, max_length=97)


@fault(MARIAN, "rules")
def pad_not_banned(bench: Bench) -> None:
    edits.set_generation(bench.onnx, bad_words_ids=None)


@fault(MARIAN, "rules", says="num_beams is 1, not 4")
def beams_lost(bench: Bench) -> None:
    edits.set_generation(bench.merged, num_beams=1)


@fault(GRANITE, "prompt")
def prompt_newline_lost(bench: Bench) -> None:
    edits.replace_text(bench.onnx / "chat_template.jinja", r"<|end_of_text|>\n", "<|end_of_text|>")


@fault(QWEN, "prompt")
def one_prompt_token_lost(bench: Bench) -> None:
    edits.replace_text(bench.merged / "chat_template.jinja", "<|audio_eos|>", "")


@fault(MOONSHINE, "prompt")
def other_start_token(bench: Bench) -> None:
    edits.set_generation(bench.onnx, decoder_start_token_id=2)


@fault(WHISPER, "prompt", says="no generation_config.json")
def generation_config_lost(bench: Bench) -> None:
    (bench.merged / "generation_config.json").unlink()


@fault(MOONSHINE, "rules", says="assistant_early_exit")
def setting_that_crashes_generate(bench: Bench) -> None:
    edits.set_generation(bench.merged, assistant_early_exit=1)


@fault(MOONSHINE, "rules", says="in generate()")
def cache_that_needs_a_gpu(bench: Bench) -> None:
    edits.set_generation(bench.merged, cache_implementation="offloaded")
