"""The libraries that people ship an artefact with. Each runs it from audio to text, with a front end of its own."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from harness.arrays import Array, Source
from harness.clips.case import Case
from harness.errors import CandidateError, CannotCheckError, describe, require_resources
from harness.families.kinds.family import Family
from harness.families.kinds.long_form import LongFormFamily
from harness.files import read_json
from harness.graphs.discovery import assign_roles
from harness.graphs.onnx_files import session_options
from harness.runtimes.offers import Host, importing
from harness.specs import STOCK_CONFIGS, Client, ClientSpec, GraphsSpec
from harness.trace import CandidateProfile

_TOKENS_A_SECOND = 6
"""The most that sherpa-onnx takes from Whisper."""
_RETRY_OF_LOOPS = {"temperature": [0.0, 0.2, 0.4, 0.6, 0.8, 1.0], "compression_ratio_threshold": 2.4}


def _log_mel(family: LongFormFamily, samples: Array) -> Array:
    """Of the samples alone, with no padding."""
    samples = np.pad(samples, (0, max(family.extractor.n_fft - len(samples), 0)))
    batch = family.extractor(samples, sampling_rate=family.sample_rate, truncation=False, padding="longest")
    return np.asarray(batch["input_features"])


def _padded(features: Array, frames: int) -> Array:
    return np.pad(features, ((0, 0), (0, 0), (0, max(frames - features.shape[-1], 0))))


class _Client(ABC):
    front_end: ClassVar[str]
    """How its Whisper features differ from transformers'."""
    hint: ClassVar[str]
    """What usually keeps it from running a folder."""

    def __init__(self, spec: ClientSpec, host: Host) -> None:
        assert spec.artefact.folder
        self.spec, self.folder, self.threads = spec, spec.artefact.folder, host.threads
        self.reference = host.reference_family
        if not self.runs(self.reference):
            raise CannotCheckError(
                f"client: {spec.client} does not run this kind of model ({self.reference.config.model_type})."
            )

    def runs(self, family: Family) -> bool:
        return isinstance(family, LongFormFamily)

    @staticmethod
    @abstractmethod
    def features(family: LongFormFamily, samples: Array) -> Array:
        """What it gives Whisper's encoder."""

    @staticmethod
    def settings(family: LongFormFamily, samples: Array) -> dict[str, object]:
        """What it does in place of the suite's generation settings."""
        return {}

    @abstractmethod
    def hear(self, samples: Array, family: Family) -> str: ...

    def transcribe(self, source: Source, case: Case) -> str:
        assert not isinstance(source, str)
        try:
            with importing(self.spec.client):
                return self.hear(source, self.reference.for_case(case))
        except CannotCheckError:
            raise
        except Exception as error:
            require_resources(error)
            raise CandidateError(f"{describe(error)}\n{self.hint}") from None

    def describe(self, profile: CandidateProfile) -> None:
        profile.front_end = f"{self.spec.client} {self.front_end}"


def _language_and_task(family: Family) -> tuple[str | None, str]:
    """As Whisper's prompt has them. None if the language is to be detected, or there is only one."""
    prompt = family.prompt()
    words = {number: family.tokenizer.convert_ids_to_tokens(number).strip("<|>") for number in prompt}
    language = next((words[number] for number in prompt if number in family.language_choices()), None)
    return None if family.detects_language else language, "translate" if "translate" in words.values() else "transcribe"


def _parakeet_head(family: Family) -> str | None:
    kind, _, head = str(family.config.model_type).partition("_")
    return head if kind == "parakeet" else None


def _has_timestamps(family: LongFormFamily, samples: Array) -> bool:
    return family.for_clip(len(samples) // family.extractor.hop_length).gives_timestamps


class FasterWhisper(_Client):
    front_end = "pads the spectrogram with zeros, where transformers pads the audio"
    hint = (
        "It reads tokenizer.json and preprocessor_config.json from the folder, and takes whisper-tiny's without them."
    )

    @staticmethod
    def features(family: LongFormFamily, samples: Array) -> Array:
        features = _log_mel(family, np.pad(samples, (0, family.extractor.hop_length)))[..., :-1]
        return _padded(features, family.window_frames)

    @staticmethod
    def settings(family: LongFormFamily, samples: Array) -> dict[str, object]:
        return {"max_new_tokens": family.long_form.max_new_tokens or family.long_form.positions // 2}

    def describe(self, profile: CandidateProfile) -> None:
        super().describe(profile)
        if not (self.folder / "tokenizer.json").exists():
            profile.hints["text"] = ["The folder has no tokenizer.json, so faster-whisper took whisper-tiny's."]
            profile.not_checked += profile.hints["text"]

    @cached_property
    def _model(self) -> Any:
        from faster_whisper import WhisperModel

        from harness.runtimes.ctranslate2.runtime import options_of

        options = {"device": "cpu", "intra_threads": self.threads} | options_of(self.spec.artefact)
        renamed = {"intra_threads": "cpu_threads", "inter_threads": "num_workers"}
        return WhisperModel(str(self.folder), **{renamed.get(key, key): value for key, value in options.items()})

    def hear(self, samples: Array, family: Family) -> str:
        assert isinstance(family, LongFormFamily)
        import ctranslate2

        ctranslate2.set_random_seed(0)
        rules, long_form, (language, task) = family.rules, family.long_form, _language_and_task(family)
        timestamps = _has_timestamps(family, samples)
        # Where the suite says nothing of it, a window that loops is tried again, as faster-whisper does by default.
        given = {
            "temperature": list(long_form.temperatures),
            "compression_ratio_threshold": long_form.compression_ratio_threshold,
        }
        fallback = given if "temperature" in family.settings.generate else _RETRY_OF_LOOPS
        segments, _ = self._model.transcribe(
            samples,
            language=language,
            task=task,
            beam_size=rules.num_beams,
            length_penalty=rules.length_penalty,
            repetition_penalty=rules.repetition_penalty,
            no_repeat_ngram_size=rules.no_repeat_ngram_size,
            suppress_tokens=list(rules.suppress_tokens),
            suppress_blank=bool(rules.begin_suppress_tokens),
            max_new_tokens=self._new_tokens(family, timestamps),
            without_timestamps=not timestamps,
            word_timestamps=family.gives_attentions,
            condition_on_previous_text=long_form.conditions_on_previous,
            initial_prompt=[token for token in long_form.prompt_ids if token != long_form.previous_text_token] or None,
            log_prob_threshold=long_form.logprob_threshold,
            no_speech_threshold=long_form.no_speech_threshold,
            **fallback,
        )
        return "".join(segment.text for segment in segments)

    @staticmethod
    def _new_tokens(family: LongFormFamily, timestamps: bool) -> int | None:
        """CTranslate2 stops at half of the prompt plus this number."""
        long_form, prompt = family.long_form, len(family.with_generate(return_timestamps=timestamps).prompt())
        if not long_form.max_new_tokens or long_form.conditions_on_previous or long_form.prompt_ids:
            return None
        return max(min(2 * long_form.max_new_tokens, long_form.positions) - prompt, 1)


class _OnnxClient(_Client):
    @staticmethod
    def settings(family: LongFormFamily, samples: Array) -> dict[str, object]:
        return {"suppress_tokens": [], "begin_suppress_tokens": [], "num_beams": 1, "return_timestamps": False}

    def describe(self, profile: CandidateProfile) -> None:
        super().describe(profile)
        profile.hears_one_window = True

    @property
    def graphs(self) -> GraphsSpec:
        assert isinstance(self.spec.artefact, GraphsSpec)
        return self.spec.artefact


class OnnxAsr(_OnnxClient):
    front_end = "suppresses no token"
    hint = (
        "For Whisper it needs encoder_model, decoder_model_merged, vocab.json and added_tokens.json. "
        "For Parakeet it needs NeMo's file names and vocab.txt."
    )

    def runs(self, family: Family) -> bool:
        return super().runs(family) or bool(_parakeet_head(family)) or not family.decoding.steps.has_decoder

    @staticmethod
    def features(family: LongFormFamily, samples: Array) -> Array:
        return family.features([samples])["input_features"]

    @cached_property
    def _model(self) -> Any:
        import onnx_asr
        from onnx_asr.utils import ModelNotSupportedError

        kind = "whisper" if isinstance(self.reference, LongFormFamily) else "wav2vec2-ctc"
        kind = f"nemo-conformer-{head}" if (head := _parakeet_head(self.reference)) else kind
        config = read_json(file) if (file := self.folder / "config.json").exists() else {}
        options = session_options({"intra_op_num_threads": self.threads} | self.graphs.runtime_options)
        try:
            return onnx_asr.load_model(
                config.get("model_type", kind) if "architectures" not in config else kind,
                [one for one in self.graphs.config_folders if one != self.folder / STOCK_CONFIGS][-1],
                quantization=self.spec.variant,
                sess_options=options,
                providers=list(self.graphs.providers),
            )
        except ModelNotSupportedError as error:
            raise CannotCheckError(f"client: onnx-asr {onnx_asr.__version__}: {error} Install a later one.") from None

    def hear(self, samples: Array, family: Family) -> str:
        language, task = _language_and_task(family) if isinstance(family, LongFormFamily) else (None, "transcribe")
        if task != "transcribe":
            raise CannotCheckError(f"client: onnx-asr cannot be told the task {task!r}.")
        return str(self._model.recognize(samples, sample_rate=family.sample_rate, language=language))


class SherpaOnnx(_OnnxClient):
    front_end = "pads with 1,000 frames of zeros, suppresses nothing and stops at 6 tokens a second"
    hint = "It needs the graphs, metadata and tokens.txt that its own export script writes."
    _TAIL, _LEAST_TAIL = 1000, 50

    def __init__(self, spec: ClientSpec, host: Host) -> None:
        super().__init__(spec, host)
        self._opened: dict[tuple[str | None, str], Any] = {}

    def runs(self, family: Family) -> bool:
        return super().runs(family) or family.config.model_type == "moonshine" or bool(_parakeet_head(family))

    @staticmethod
    def features(family: LongFormFamily, samples: Array) -> Array:
        features = _log_mel(family, samples)[..., : family.window_frames - SherpaOnnx._LEAST_TAIL]
        return _padded(features, min(features.shape[-1] + SherpaOnnx._TAIL, family.window_frames))

    @staticmethod
    def settings(family: LongFormFamily, samples: Array) -> dict[str, object]:
        limit = min(max(_TOKENS_A_SECOND * len(samples) // family.sample_rate, 1), family.long_form.positions // 2)
        return _OnnxClient.settings(family, samples) | {"max_new_tokens": limit}

    def _files(self) -> dict[str, str]:
        roles = assign_roles(self.graphs.graph_files)
        encoder, decoder = roles.get("encoder"), roles.get("decoder_merged") or roles.get("decoder_with_past")
        tokens = [file for folder in self.graphs.config_folders for file in sorted(folder.glob("*tokens.txt"))]
        head = _parakeet_head(self.reference)
        graphs = {"model": encoder} if head == "ctc" else {"encoder": encoder, "decoder": decoder}
        graphs |= {"joiner": roles.get("joiner")} if head in ("rnnt", "tdt") else {}
        files = {name: graph and graph.path for name, graph in graphs.items()} | {"tokens": next(iter(tokens), None)}
        if lacking := [name for name, file in files.items() if not file]:
            raise FileNotFoundError(f"the folder lacks these of its files: {', '.join(lacking)}")
        return {name: str(file) for name, file in files.items()}

    def _recogniser(self, language: str | None, task: str) -> Any:
        from sherpa_onnx import OfflineRecognizer

        options = self._files() | {"num_threads": self.threads}
        if isinstance(self.reference, LongFormFamily):
            return OfflineRecognizer.from_whisper(**options, language=language or "", task=task)
        if not (head := _parakeet_head(self.reference)):
            return OfflineRecognizer.from_moonshine_v2(**options)
        options["feature_dim"] = self.reference.extractor.feature_size
        if head == "ctc":
            return OfflineRecognizer.from_nemo_ctc(**options)
        return OfflineRecognizer.from_transducer(**options, model_type="nemo_transducer")

    def hear(self, samples: Array, family: Family) -> str:
        told = _language_and_task(family) if isinstance(family, LongFormFamily) else (None, "")
        if told not in self._opened:
            # One at a time, as each holds the weights.
            self._opened.clear()
            self._opened[told] = self._recogniser(*told)
        stream = self._opened[told].create_stream()
        stream.accept_waveform(family.sample_rate, samples)
        self._opened[told].decode_stream(stream)
        return str(stream.result.text)


class OpenVinoGenAi(_Client):
    front_end = "computes the spectrogram itself"
    hint = "It needs a stateful folder of optimum-intel, with its tokenizer's IR and its configs."

    @staticmethod
    def features(family: LongFormFamily, samples: Array) -> Array:
        return family.clip_features(samples)[0]

    @cached_property
    def _pipeline(self) -> Any:
        # This import also keeps OpenVINO's telemetry off, so it goes first.
        from harness.runtimes.openvino import DEVICE, properties_of

        # isort: split
        from openvino_genai import WhisperPipeline

        return WhisperPipeline(self.folder, DEVICE, **properties_of(self.spec.artefact, self.threads))

    def hear(self, samples: Array, family: Family) -> str:
        assert isinstance(family, LongFormFamily)
        rules, long_form, (language, task) = family.rules, family.long_form, _language_and_task(family)
        config = self._pipeline.get_generation_config()
        settings: dict[str, object] = {
            name: getattr(rules, name) for name in ("num_beams", "length_penalty", "repetition_penalty")
        }
        settings["return_timestamps"] = _has_timestamps(family, samples)
        settings |= {key: value for key, value in family.settings.generate.items() if key in _GENAI_SETTINGS}
        if family.language_choices():
            settings |= {"language": language and f"<|{language}|>", "task": task}
        if long_form.prompt_ids:
            settings["initial_prompt"] = family.text(long_form.prompt_ids[1:])
        for name, value in settings.items():
            setattr(config, name, value)
        return str(self._pipeline.generate(samples.tolist(), config).texts[0])


_GENAI_SETTINGS = (
    "max_new_tokens",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "suppress_tokens",
    "begin_suppress_tokens",
)
CLIENTS: dict[Client, type[_Client]] = {
    "faster-whisper": FasterWhisper,
    "onnx-asr": OnnxAsr,
    "sherpa-onnx": SherpaOnnx,
    "openvino-genai": OpenVinoGenAi,
}


def _open(spec: ClientSpec, host: Host) -> _Client:
    return CLIENTS[spec.client](spec, host)


RUNTIME = _open
