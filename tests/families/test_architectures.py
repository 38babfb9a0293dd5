"""Every architecture that writes text passes or is refused for a true reason. The newer splits are held to stock."""

import re
import shutil
import sys

import onnx.parser
import pytest
import soundfile
import torch
import transformers

from devkit.architectures import CLASSES, VARIANTS, build
from devkit.projects import CLIPS, REPOSITORY, edited_json, our_rows, write_clips, write_rows
from harness.errors import CannotCheckError
from harness.families import open_family
from harness.runtimes.graphs.lookups import token_lookups
from harness.runtimes.graphs.subgraphs import Scope
from harness.specs import Settings
from tests.families.in_process import check_here

REFUSED = {
    "dia": "text into speech",
    "vibevoice": "text into speech",
    "pop2piano": "MIDI",
    "kyutai_speech_to_text": "a new frame of audio with each token",
    "voxtral_realtime": "a new frame of audio with each token",
    "nemotron_asr_streaming": "streaming transducer",
    "nemotron3_5_asr": "streaming transducer",
}
# Probes nearly double the time, so they run only where they need care: no tokens, NaN, positions, padding.
PROBED = ("blenderbot-small", "speech_to_text", "encoder-decoder", "omniasr")
NEWER_SPLITS = ("canary", "granite_speech_plus", "m2m_100", "mbart50", "qwen3_asr", "voxtral")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    suites = {}
    return lambda name: suites.get(name) or suites.setdefault(name, build(name, tmp_path_factory.mktemp(name)))


def assert_passes(checked, *pipelines):
    assert checked.result.verdict == "pass", (checked.result.error, checked.findings)
    assert list(checked.result.pipelines) == ["native", *pipelines]


@pytest.mark.parametrize("name", sorted({*CLASSES, *VARIANTS} - {*REFUSED, *NEWER_SPLITS}))
def test_native_and_merged_pass(tiny, tmp_path, name):
    assert_passes(check_here(tmp_path, probes=name in PROBED, pipelines=["merged"], **tiny(name)), "merged")


@pytest.mark.parametrize("name", NEWER_SPLITS)
def test_a_split_passes_with_probes(tiny, tmp_path, name):
    checked = check_here(tmp_path, probes=True, pipelines=["merged", "manual"], **tiny(name))

    assert_passes(checked, "merged", "manual")
    assert (checked.result.pipelines["manual"].chrf is not None) == (name in ("m2m_100", "mbart50"))


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_gives_the_reason_and_needs_no_weights(tmp_path, name):
    transformers.AutoConfig.for_model(name).save_pretrained(tmp_path / "model")
    result = check_here(tmp_path, model="model", clips=write_clips(tmp_path, "en_6")).result

    assert result.verdict == "error" and REFUSED[name] in result.error


def test_the_manual_gives_the_count():
    manual = " ".join((REPOSITORY / "docs" / "models.md").read_text("utf-8").split())
    counts = re.search(r"Of the (\d+) architectures .*? (\d+) pass", manual)

    assert tuple(map(int, counts.groups())) == (len(CLASSES), len(CLASSES) - len(REFUSED))


@pytest.mark.parametrize(
    ("name", "told", "arguments"),
    [
        ("canary", {"language": "de", "source_language": "pt-br"}, {"source_language": "pt", "target_language": "de"}),
        ("qwen3_asr", {"language": "por", "prompt": "Lisboa"}, {"language": "Portuguese", "prompt": "Lisboa"}),
        ("voxtral", {"language": "por"}, {"language": "pt", "model_id": "", "format": "wav"}),
        ("fun_asr_nano", {"language": "en"}, {"language": "en"}),
    ],
)
def test_the_reference_is_the_model_as_its_docs_call_it(tiny, name, told, arguments):
    folder, samples = tiny(name)["model"], soundfile.read(CLIPS / "pt_1.flac", dtype="float32")[0]
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    inputs = transformers.AutoProcessor.from_pretrained(folder).apply_transcription_request(samples, **arguments)
    stock = model.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    family = open_family(folder, Settings(**told))
    call = family.generate(model, family.features([samples]))

    assert family.full_prompt(call.features, family.prompt()) + call.path == stock.sequences[0].tolist()
    assert torch.equal(torch.from_numpy(call.logits), torch.stack(stock.logits, dim=1))


@pytest.mark.parametrize(
    ("name", "table", "cause"),
    [
        ("canary", {"language": "ja"}, "knows no language 'ja'"),
        ("qwen3_asr", {"language": "zu"}, "knows no language 'zu'"),
        ("qwen3_asr", {"system": "Be brief."}, "without a system turn"),
        ("voxtral", {"language": "tlh"}, "knows no language 'tlh'"),
        ("cohere_asr", {}, "Give `language`"),
        ("omniasr", {"language": "en"}, "Leave `language` out"),
        ("omniasr", {"prompt": "Lisboa"}, "takes none"),
        ("seamless_m4t_text", {"language": "de"}, "knows no language 'de'"),
    ],
)
def test_what_a_model_cannot_be_told_is_refused(tiny, tmp_path, name, table, cause):
    (row,) = our_rows("es_1" if name.endswith("text") else "en_6")
    clips = write_rows(tmp_path / "clips.jsonl", [{key: value for key, value in row.items() if "lang" not in key}])

    assert cause in check_here(tmp_path, **tiny(name) | table | {"clips": clips}).result.error


def test_qwen3_asr_gives_the_transcript_without_the_language(tiny):
    family = open_family(tiny("qwen3_asr")["model"], Settings())

    assert family.text(family.target_ids("language English<asr_text>Hello.")) == "Hello."


def test_voxtral_answers_a_prompt_with_beams(tiny, tmp_path):
    table = {"prompt": "Who speaks?", "generate": {"num_beams": 2}, "pipelines": ["manual"]}
    checked = check_here(tmp_path, **tiny("voxtral") | table)
    (case,) = checked.result.golden.cases.values()

    assert_passes(checked, "manual")
    assert "Who speaks?" in open_family(tiny("voxtral")["model"], Settings()).text(case.prompt)


def test_voxtral_without_its_tokenizer_names_the_remedy(tiny, monkeypatch):
    folder = tiny("voxtral")["model"]
    monkeypatch.setitem(sys.modules, "mistral_common", None)

    with pytest.raises(CannotCheckError, match="pip install 'mistral-common"):
        open_family(folder, Settings()).prompt()


def test_faults_in_shipped_checkpoints_of_the_newer_families_are_caught(tiny, tmp_path):
    def causes(name, spoil):
        model = tiny(name)["model"]
        spoil(shutil.copytree(model, tmp_path / name))
        checked = check_here(tmp_path, model=model, merged=name, clips=tiny(name)["clips"], pipelines=["merged"])
        return {finding.stage for finding in checked.findings}

    def without_punctuation(folder):
        (file := folder / "chat_template.jinja").write_text(file.read_text().replace("<|pnc|>", ""))

    def with_two_tokens_swapped(folder):
        with edited_json(folder / "tekken.json") as tekken:
            first, second = tekken["special_tokens"][3:5]
            first["token_str"], second["token_str"] = second["token_str"], first["token_str"]

    def with_a_shorter_window(folder):
        with edited_json(folder / "config.json") as config:
            config["audio_config"]["n_window_infer"] = 100

    assert "prompt" in causes("canary", without_punctuation)
    assert "prompt" in causes("voxtral", with_two_tokens_swapped)
    assert "encoder" in causes("qwen3_asr", with_a_shorter_window)


def test_positions_that_are_counted_from_the_ids_are_no_part_of_the_embedding_table():
    """As in an export of M2M100."""
    graph = onnx.parser.parse_graph(
        """g (int64[1, n] ids) => (float[1, n, 1] hidden)
        <float[3, 1] tokens = {1, 2, 3}, float[3, 1] positions = {4, 5, 6}, int64 one = {1}> {
            rows = Gather(tokens, ids)
            is_word = Min(ids, one)
            count = CumSum(is_word, one)
            places = Mul(count, is_word)
            offsets = Gather(positions, places)
            sum = Add(rows, offsets)
            hidden = Relu(sum)
        }"""
    )

    assert [list(part.weights) for part in token_lookups(Scope(graph), "ids")] == [["tokens"]]
