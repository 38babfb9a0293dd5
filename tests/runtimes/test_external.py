"""Whole runtimes, of which only the text can be seen."""

import re
import shutil
import sys

from devkit.projects import CLIPS, MODELS, REPOSITORY
from tests.artefacts.optimum import optimum_whisper
from tests.artefacts.suites import WHISPER, gate, message, verdicts

APP = """
from pathlib import Path
import soundfile

def samples(audio, sr, language="none"):
    assert (audio.dtype, audio.ndim, sr, language) == ("float32", 1, 16000, "en")
    return Path("said.txt").read_text()

def file(audio_path):
    return samples(*soundfile.read(audio_path, dtype="float32"), "en")

def mishears(audio):
    return "ten of spades"

def gives_nothing(audio):
    pass

def needs_more(audio, model):
    pass
"""


def script(code, *arguments, **settings):
    return {"command": [sys.executable, "-S", "-c", code, *arguments]} | settings


def test_the_onnx_asr_recipe_of_the_docs(tmp_path):
    page = (REPOSITORY / "docs" / "layouts.md").read_text("utf-8")
    (tmp_path / "my_app.py").write_text(re.search(r"```python\n(# my_app\.py.*?)```", page, re.DOTALL)[1])
    (tmp_path / "dist").mkdir()
    (tmp_path / "dist" / "onnx").symlink_to(optimum_whisper())
    outcome = gate(tmp_path, WHISPER, ["en_6"], {"onnx-asr": {"python": "my_app:transcribe"}})
    assert outcome.status == 0, outcome.output
    assert outcome.suite.pipelines["onnx-asr"].not_checked[0].startswith("It gives only text")


def test_python_functions(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "said.txt").write_text("ten of clubs\n")
    expected = {"samples": "pass", "file": "pass", "mishears": "text", "gives_nothing": "text", "needs_more": "error"}
    extra = {name: {"python": f"app:{name}"} for name in expected}
    extra["declared"] = extra["mishears"] | {"precision": "int8"}
    outcome = gate(tmp_path, MODELS / "moonshine-mini", ["en_6"], extra)
    assert verdicts(outcome) == expected | {"declared": "wer"}


def test_without_reference_texts_a_declared_precision_is_held_against_natives_text(tmp_path):
    (tmp_path / "unlabelled").mkdir()
    shutil.copy(CLIPS / "en_2.flac", tmp_path / "unlabelled")
    texts = {
        "close": ("He was not an ill-disposed young men.", None),
        "silent": ("", "gives no text"),
        "loops": ("he was not " * 9, "loops"),
        "garbled": ("he is now at all this post yonder", "of its words differ"),
    }
    extra = {name: script(f"print({text!r})", "{audio}", precision="int8") for name, (text, _) in texts.items()}
    outcome = gate(tmp_path, MODELS / "moonshine-mini", "unlabelled", extra)
    assert verdicts(outcome) == dict.fromkeys(texts, "text") | {"close": "pass"}
    assert all(says in message(outcome, name) for name, (_, says) in texts.items() if says)


def test_a_users_function_finds_torch_as_it_is(tmp_path):
    (tmp_path / "app.py").write_text(
        "import torch\ndef hear(audio):\n"
        "    is_stock = torch.nn.functional.linear is torch._C._nn.linear and torch.is_grad_enabled()\n"
        "    return 'ten of clubs' if is_stock else 'patched'"
    )
    assert verdicts(gate(tmp_path, MODELS / "moonshine-mini", ["en_6"], {"app": {"python": "app:hear"}})) == {
        "app": "pass"
    }


def test_commands(tmp_path):
    hears = (
        "import sys, wave; wav, file, language, literal = sys.argv[1:];"
        "assert wave.open(wav).getframerate() == 16000 and file.endswith('en_6.flac');"
        "assert (language, literal) == ('--in=en', '$HOME; *'); print('ten of clubs')"
    )
    extra = {
        "right": script(hears, "{audio}", "{file}", "--in={language}", "$HOME; *"),
        "exits": script("import sys; print('ten of clubs'); sys.exit('out of licences')", "{audio}"),
        "hangs": script("import time; time.sleep(600)", "{audio}", timeout=1),
        "absent": {"command": ["no-such-program", "{audio}"]},
        "textual": script("", "{text}"),
    }
    outcome = gate(tmp_path, MODELS / "moonshine-mini", ["en_6"], extra)
    assert verdicts(outcome) == {
        "right": "pass",
        "exits": "text",
        "hangs": "text",
        "absent": "error",
        "textual": "error",
    }
    assert "out of licences" in message(outcome, "exits")
    assert "no answer within 1 s" in message(outcome, "hangs")


def test_a_command_for_a_text_model(tmp_path):
    outcome = gate(
        tmp_path, MODELS / "marian-mini", ["es_1"], {"echo": script("import sys; print(sys.argv[1])", "{text}")}
    )
    assert outcome.suite.pipelines["echo"].cases["es_1"].text == outcome.suite.cases["es_1"].source_text
    assert verdicts(outcome) == {"echo": "text"}
