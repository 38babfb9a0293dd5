"""Each architecture's processor or tokenizer, of its own class, over a vocabulary of single letters."""

import base64
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers as hf
from tokenizers import pre_tokenizers

from devkit.projects import MODELS

_LETTERS = ["▁", *"abcdefghijklmnopqrstuvwxyz."]
_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
_IDS = {token: number for number, token in enumerate(_SPECIALS + _LETTERS)}
_PIECES = MODELS / "marian-mini" / "source.spm"
_TAGS = ("startofcontext", "startoftranscript", "emo:undefined", "pnc", "noitn", "notimestamp", "nodiarize")
_LANGUAGES = ("en", "de", "pt", "uk")
# Writes out every field of a request, so that none is dropped unnoticed.
_CHAT = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{% for part in turn.content %}"
    "{% if part.type == 'audio' %}AUDIO{% else %}{{ part.text or part.language }}{% endif %}{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_TAGGED = (
    "{% for part in messages[0].content if part.type == 'text' %}<|startofcontext|><|startoftranscript|>"
    "<|{{ part.source_language or part.language }}|><|{{ part.target_language or part.language }}|><|pnc|>{% endfor %}"
)


def any_text(folder: Path | None = None, *added: str, **named: str) -> Any:
    """Bytes. It stands in where the architecture's own tokenizer does nothing but split text."""
    vocabulary = {token: i for i, token in enumerate(_SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    specials = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIALS, strict=True))
    backend = hf.GPT2Tokenizer(vocab=vocabulary, merges=[], **specials).backend_tokenizer
    tokenizer = hf.TokenizersBackend(tokenizer_object=backend, **specials, **named)
    tokenizer.add_tokens(list(added), special_tokens=True)
    return tokenizer


def _written(file: Path, table: Any) -> str:
    file.write_text(table if isinstance(table, str) else json.dumps(table), encoding="utf-8")
    return str(file)


def _unigram(kind: str, folder: Path, **options: Any) -> Any:
    return getattr(hf, kind)(vocab=[(token, -1.0) for token in _IDS], **options)


def _seamless_text(folder: Path) -> Any:
    return hf.SeamlessM4TTokenizer(vocab=_IDS, merges=[], additional_special_tokens=["__eng__", "__fra__", "__spa__"])


def _fsmt(folder: Path) -> Any:
    source, target = (_written(folder / f"vocab-{side}.json", _IDS) for side in ("src", "tgt"))
    return hf.FSMTTokenizer(["es", "en"], source, target, _written(folder / "merges.txt", ""))


def _chat(kind: str, extractor: Callable[[], Any], audio: str, *others: str, template: str = _CHAT) -> Any:
    def make(folder: Path) -> Any:
        tokenizers = [any_text(folder, audio, *others)] * (2 if kind == "Nemotron3_5Transcribe" else 1)
        return getattr(hf, f"{kind}Processor")(
            extractor(), *tokenizers, chat_template=template.replace("AUDIO", audio, 1)
        )

    return make


def _qwen3_asr(folder: Path) -> Any:
    named = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    tokenizer = any_text(folder, **named)
    tokenizer.add_tokens(["<asr_text>"])
    template = _CHAT.replace("AUDIO", "<|audio_start|><|audio_pad|><|audio_end|>")
    return hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(), tokenizer, chat_template=template)


def _voxtral(folder: Path) -> Any:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    named = {token["rank"]: token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS}
    named |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {
            "pattern": r"\s?\S+|\s",
            "default_vocab_size": 296,
            "default_num_special_tokens": 40,
            "version": "v7",
        },
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None} for i in range(256)
        ],
        "special_tokens": [
            {"rank": i, "token_str": named.get(i, f"<SPECIAL_{i}>"), "is_control": True} for i in range(40)
        ],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "chunk_length_s": 30,
            "audio_encoding_config": spectrogram,
        },
    }
    (folder.parent / "tekken").mkdir()
    tokenizer = hf.MistralCommonBackend(_written(folder.parent / "tekken" / "tekken.json", tekken))
    return hf.VoxtralProcessor(hf.WhisperFeatureExtractor(128), tokenizer)


def _tagged() -> Any:
    return any_text(None, "▁", *(f"<|{tag}|>" for tag in _TAGS + _LANGUAGES))


def _miniature(name: str, folder: Path) -> Any:
    return hf.AutoProcessor.from_pretrained(MODELS / name)


def _with_text(processor: str, extractor: str, folder: Path, **options: Any) -> Any:
    return getattr(hf, f"{processor}Processor")(getattr(hf, f"{extractor}FeatureExtractor")(**options), any_text())


def _ctc(processor: str, extractor: str, folder: Path) -> Any:
    tokenizer = hf.ParakeetTokenizer(tokenizer_object=any_text().backend_tokenizer, pad_token="<pad>")
    return getattr(hf, f"{processor}Processor")(getattr(hf, f"{extractor}FeatureExtractor")(), tokenizer)


def _whisper_mels() -> Any:
    return hf.WhisperFeatureExtractor(128)


_WAV2VEC2 = "data2vec-audio hubert sew sew-d unispeech unispeech-sat wav2vec2 wav2vec2-conformer wavlm"
FRONT_ENDS: dict[str, Callable[[Path], Any]] = {
    # Text.
    "fsmt": _fsmt,
    "m2m_100": lambda folder: hf.M2M100Tokenizer(_written(folder / "vocab.json", _IDS), str(_PIECES)),
    "marian": lambda folder: hf.AutoTokenizer.from_pretrained(MODELS / "marian-mini"),
    "mbart": partial(_unigram, "MBartTokenizer"),
    "mbart50": partial(_unigram, "MBart50Tokenizer"),
    "plbart": lambda folder: hf.PLBartTokenizer(str(_PIECES)),
    "prophetnet": lambda folder: hf.ProphetNetTokenizer(
        _written(
            folder / "prophetnet.tokenizer",
            "\n".join(
                ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
            ),
        )
    ),
    **dict.fromkeys(("nllb", "nllb-moe"), lambda folder: hf.NllbTokenizer(vocab=_IDS, merges=[])),
    **dict.fromkeys(("seamless_m4t_text", "seamless_m4t_v2_text"), _seamless_text),
    # Speech, to a decoder that attends to it.
    "canary": lambda folder: hf.CanaryProcessor(hf.ParakeetFeatureExtractor(128), _tagged(), _TAGGED),
    "cohere_asr": lambda folder: hf.CohereAsrProcessor(hf.CohereAsrFeatureExtractor(), _tagged()),
    "cohere_asr_v2": lambda folder: hf.CohereAsrV2Processor(
        hf.CohereAsrFeatureExtractor(), _tagged(), any_text(), _TAGGED
    ),
    "moonshine": partial(_miniature, "moonshine-mini"),
    "moonshine_streaming": partial(_with_text, "MoonshineStreaming", "Wav2Vec2", return_attention_mask=True),
    **dict.fromkeys(
        ("seamless_m4t", "seamless_m4t_v2"),
        lambda folder: hf.SeamlessM4TProcessor(hf.SeamlessM4TFeatureExtractor(), _seamless_text(folder)),
    ),
    "speech-encoder-decoder": partial(_with_text, "Wav2Vec2", "Wav2Vec2"),
    "speech_to_text": lambda folder: hf.Speech2TextProcessor(
        hf.Speech2TextFeatureExtractor(),
        hf.Speech2TextTokenizer(str(_PIECES.with_name("vocab.json")), str(_PIECES)),
    ),
    "speecht5": lambda folder: hf.SpeechT5Processor(hf.SpeechT5FeatureExtractor(), hf.SpeechT5Tokenizer(str(_PIECES))),
    "whisper": partial(_with_text, "Whisper", "Whisper"),
    # Speech, in a language model's prompt.
    "audioflamingo3": _chat("AudioFlamingo3", _whisper_mels, "<sound>"),
    "fun_asr_nano": _chat("FunAsrNano", lambda: hf.FunAsrNanoFeatureExtractor(), "<|object_ref_start|>"),
    "glmasr": _chat("GlmAsr", _whisper_mels, "<|pad|>"),
    **dict.fromkeys(("granite_speech", "granite_speech_plus"), partial(_miniature, "granite-mini")),
    "moss_transcribe_diarize": _chat(
        "MossTranscribeDiarize",
        lambda: hf.MossTranscribeDiarizeFeatureExtractor(),
        "<|audio_pad|>",
        "<|audio_start|>",
        "<|audio_end|>",
    ),
    "musicflamingo": _chat("MusicFlamingo", _whisper_mels, "<sound>", "<|sound_bos|>", "<|sound_eos|>"),
    "nemo_speechlm": _chat("Nemotron3_5Transcribe", lambda: hf.NemotronAsrStreamingFeatureExtractor(128), "<|audio|>"),
    "omniasr": _chat("OmniASR", lambda: hf.OmniASRFeatureExtractor(), "<extra_id_1>"),
    "qwen2_audio": partial(_miniature, "qwen2-audio-mini"),
    "qwen3_asr": _qwen3_asr,
    "vibevoice_asr": _chat(
        "VibeVoiceAsr",
        lambda: hf.VibeVoiceAcousticTokenizerFeatureExtractor(),
        "<|box_start|>",
        "<|object_ref_start|>",
        "<|object_ref_end|>",
        template=_CHAT.replace("AUDIO", "AUDIO <|AUDIO_DURATION|> s"),
    ),
    "voxtral": _voxtral,
    # CTC and transducers.
    **dict.fromkeys(_WAV2VEC2.split(), partial(_miniature, "wav2vec2-mini")),
    "granite_speech5_ctc": partial(_ctc, "GraniteSpeech5", "GraniteSpeech5"),
    "lasr_ctc": lambda folder: hf.LasrProcessor(hf.LasrFeatureExtractor(), _unigram("LasrTokenizer", folder)),
    "omniasr_ctc": partial(_ctc, "OmniASRCTC", "OmniASR"),
    **{f"parakeet_{head}": partial(_miniature, f"parakeet-{head}-mini") for head in ("ctc", "rnnt", "tdt")},
    "wav2vec2-bert": lambda folder: hf.Wav2Vec2BertProcessor(
        hf.SeamlessM4TFeatureExtractor(), _miniature("wav2vec2-mini", folder).tokenizer
    ),
}
