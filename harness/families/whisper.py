"""Whisper: 30 s windows of log-mel features, and a prompt that names language and task."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from harness.arrays import Source, Tensors
from harness.errors import CannotCheckError, LanguageError
from harness.families.kinds.family import Model
from harness.families.kinds.front_end import Detect
from harness.families.kinds.long_form import LongFormFamily
from harness.files import read_json
from harness.graphs.torch_graph import Example
from harness.specs import LONG_FORM_SETTINGS
from harness.trace import DecodingRules
from harness.wording import nearest

_ENGLISH_ONLY_TOKENS = 51864


class Whisper(LongFormFamily):
    own_settings = ("task", "language", *LONG_FORM_SETTINGS)
    prompt_settings = (
        "task", "language", "forced_decoder_ids", "lang_to_id", "task_to_id", "is_multilingual",
        "no_timestamps_token_id",
    )  # fmt: skip
    idle_settings = ("alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id", "no_timestamps_token_id")

    @property
    def positions(self) -> int:
        return int(self.config.max_target_positions)

    @property
    def window(self) -> int:
        return int(self.extractor.n_samples)

    def boundaries(self) -> dict[str, list[int]]:
        return {"window": [self.window + self.extractor.hop_length]}

    def features(self, sources: Sequence[Source]) -> Tensors:
        batch = self.extractor(list(sources), sampling_rate=self.sample_rate, return_tensors="np")
        return {"input_features": batch["input_features"]}

    def encoder_examples(self) -> dict[str, Example]:
        return {"input_features": Example(("batch", 2), self.config.num_mel_bins, self.window_frames)}

    def new_token_limit(self, config: Any, prompt_length: int) -> int:
        # Whisper's generate() does not count the prompt towards `max_length`.
        wanted = config.max_new_tokens or config.max_length or 20
        return min(int(wanted), self.positions - prompt_length)

    @property
    def _language_ids(self) -> dict[str, int]:
        multilingual = self._setting("is_multilingual") is not False
        return (self._setting("lang_to_id") or {}) if multilingual else {}

    @cached_property
    def _language_token(self) -> str | None:
        """`pt-BR`, `pt_br`, `portuguese` and `<|pt|>` are all `<|pt|>`. None if the prompt needs none."""
        if not (language := self.settings.language or self._setting("language")):
            return None
        name = language.lower().strip("<|>")
        token = f"<|{TO_LANGUAGE_CODE.get(name) or name.replace('_', '-').partition('-')[0]}|>"
        if token in self._language_ids:
            return token
        if self._language_ids:
            known = [token.strip("<|>") for token in self._language_ids] + list(TO_LANGUAGE_CODE)
            raise LanguageError(
                f"the model knows no language {language!r}{nearest(language, known)}. Use a code such as 'en'."
            )
        if self._setting("is_multilingual") is False or self.config.vocab_size == _ENGLISH_ONLY_TOKENS:
            if token == "<|en|>":
                return None
            raise LanguageError(f"the model is English-only, and cannot be told the language {language!r}.")
        if self.tokenizer.get_vocab().get(token, -1) in self._forced_ids():
            return None
        raise LanguageError(
            f"generate() cannot be told the language {language!r}, as the generation config has no lang_to_id. "
            "Copy the generation_config.json of a current Whisper of the same size into the folder."
        )

    def check_adapter(self, model: Model) -> None:
        encoder = model.get_encoder()
        if wrapped := [name for name in ("conv1", "conv2") if not hasattr(getattr(encoder, name), "stride")]:
            raise CannotCheckError(
                f"{self.adapter}: it adapts the encoder's convolutions ({', '.join(wrapped)}), and transformers "
                "cannot run Whisper with an adapter on them. Merge it with peft, and give the result as `model`."
            )

    def check_settings(self) -> None:
        super().check_settings()
        task, tasks = self._setting("task"), self._setting("task_to_id")
        if task and tasks and task not in tasks:
            raise CannotCheckError(f"generate.task: {task!r} is not one of {', '.join(tasks)}.")
        room = self.positions - len(self.prompt())
        if (self.settings.generate.get("max_new_tokens") or 0) > room:
            raise CannotCheckError(
                f"generate.max_new_tokens: the model has room for {room} after its prompt. Lower it."
            )

    def check_language(self) -> None:
        _ = self._language_token

    def generate_arguments(self) -> dict[str, Any]:
        # One call. Clips that need more are decoded by `generate_long`.
        return {"language": self._language_token, "force_unique_generate_call": True}

    def detection_prompt(self) -> list[int] | None:
        return super().prompt() if self._language_ids else None

    def _forced_ids(self) -> list[int | None]:
        forced = self._setting("forced_decoder_ids")
        if forced is None and self.files.config:
            forced = read_json(self.files.config / "config.json").get("forced_decoder_ids")
        return [token for _, token in forced] if forced and forced[0][0] == 1 else []

    @property
    def detects_language(self) -> bool:
        is_forced = not self._setting("task") and self._forced_ids()[:1] not in ([], [None])
        return bool(self._language_ids) and not (self._language_token or is_forced)

    def language_choices(self) -> list[int]:
        return sorted(self._language_ids.values())

    def prompt(self, detect: Detect | None = None) -> list[int]:
        start = super().prompt()
        token, task = self._language_token, self._setting("task")
        ids = [] if token or task else self._forced_ids()
        if token:
            ids, task = [self._language_ids[token]], task or "transcribe"
        elif self.detects_language:
            choices = self.language_choices()
            ids = [choices[int(np.argmax(detect(start)[choices])) if detect else 0], *ids[1:]]
        if task and self._setting("task_to_id"):
            ids.append(self._setting("task_to_id")[task])
        no_timestamps = self._setting("no_timestamps_token_id")
        ids = ids[:-1] if ids[-1:] == [no_timestamps] else ids
        ids += [] if self._setting("return_timestamps") else [no_timestamps]
        return start + [token_id for token_id in ids if token_id is not None]

    def decoding_rules(self) -> DecodingRules:
        decoding_rules = super().decoding_rules()
        for token in self._language_ids:
            # Shares the generation config, which is slow to make a hundred times.
            speaker = copy.copy(self)
            speaker._language_token = token
            decoding_rules.prompts[f"the prompt for {token}"] = speaker.prompt()
        return decoding_rules


FAMILY = Whisper
