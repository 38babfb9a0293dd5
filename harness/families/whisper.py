"""Whisper: 30 s windows of log-mel features, and a prompt that names language and task."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from harness.arrays import Source, Tensors
from harness.errors import CannotCheckError
from harness.families.kinds.encoder_decoder import EncoderDecoderFamily
from harness.families.kinds.family import Detect
from harness.files import read_json
from harness.graphs.torch_graph import Example
from harness.trace import Conduct
from harness.wording import nearest

# Each of these makes generate() decode again, or by other rules.
_LONG_FORM = (
    "return_timestamps",
    "no_speech_threshold",
    "logprob_threshold",
    "compression_ratio_threshold",
    "condition_on_prev_tokens",
)


class Whisper(EncoderDecoderFamily):
    own_settings = ("task", "language", *_LONG_FORM)

    def _setting(self, name: str) -> Any:
        return getattr(self.generation_config, name, None)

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
        frames = 2 * self.config.max_source_positions
        return {"input_features": Example(("batch", 2), self.config.num_mel_bins, frames)}

    def unsupported(self) -> list[str]:
        return super().unsupported() + [name for name in _LONG_FORM if self._setting(name)]

    def new_token_limit(self, config: Any, prompt_length: int) -> int:
        # Whisper's generate() does not count the prompt towards `max_length`.
        wanted = config.max_new_tokens or config.max_length or 20
        return min(int(wanted), self.positions - prompt_length)

    @property
    def _language_ids(self) -> dict[str, int]:
        multilingual = self._setting("is_multilingual") is not False
        return (self._setting("lang_to_id") or {}) if multilingual else {}

    def _language_token(self, language: str | None) -> str | None:
        """`pt-BR`, `pt_br`, `portuguese` and `<|pt|>` are all `<|pt|>`."""
        language = language or self._setting("language")
        if not language or not self._language_ids:
            return None
        name = language.lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if f"<|{code}|>" not in self._language_ids:
            known = [token.strip("<|>") for token in self._language_ids] + list(TO_LANGUAGE_CODE)
            raise CannotCheckError(
                f"the model knows no language {language!r}{nearest(language, known)}. Use a code such as 'en'."
            )
        return f"<|{code}|>"

    def check_settings(self) -> None:
        super().check_settings()
        task, tasks = self._setting("task"), self._setting("task_to_id")
        if task and tasks and task not in tasks:
            raise CannotCheckError(f"generate.task: {task!r} is not one of {', '.join(tasks)}.")
        room = self.positions - len(self.prompt(None))
        if (self.settings.generate.get("max_new_tokens") or 0) > room:
            raise CannotCheckError(
                f"generate.max_new_tokens: the model has room for {room} after its prompt. Lower it."
            )

    def check_language(self, language: str) -> None:
        self._language_token(language)

    def generate_arguments(self, language: str | None) -> dict[str, Any]:
        # Two timestamp tokens in a row would otherwise start a second pass over the window.
        return {"language": self._language_token(language), "force_unique_generate_call": True}

    def detection_prompt(self) -> list[int] | None:
        return super().prompt(None) if self._language_ids else None

    def _forced_ids(self) -> list[int | None]:
        forced = self._setting("forced_decoder_ids")
        if forced is None:
            file = (self.own.generation or self.folder) / "config.json"
            forced = read_json(file if file.exists() else self.folder / "config.json").get("forced_decoder_ids")
        return [token for _, token in forced] if forced and forced[0][0] == 1 else []

    def prompt(self, language: str | None, detect: Detect | None = None) -> list[int]:
        start = super().prompt(None)
        token, task = self._language_token(language), self._setting("task")
        ids = [] if token or task else self._forced_ids()
        if token:
            ids, task = [self._language_ids[token]], task or "transcribe"
        elif self._language_ids and (not ids or ids[0] is None):
            choices = sorted(self._language_ids.values())
            ids = [choices[int(np.argmax(detect(start)[choices])) if detect else 0], *ids[1:]]
        if task and self._setting("task_to_id"):
            ids.append(self._setting("task_to_id")[task])
        no_timestamps = self._setting("no_timestamps_token_id")
        if ids[-1:] != [no_timestamps] and not self._setting("return_timestamps"):
            ids.append(no_timestamps)
        return start + [token_id for token_id in ids if token_id is not None]

    def conduct(self) -> Conduct:
        conduct = super().conduct()
        conduct.prompts |= {f"the prompt for {token}": self.prompt(token) for token in self._language_ids}
        conduct.rules |= {name: self._setting(name) for name in _LONG_FORM if self._setting(name)}
        return conduct


FAMILY = Whisper
