"""Models that decode a clip window by window, as Whisper does: by stock `generate()`, watched, or by our strategy."""

import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from transformers.models.whisper import generation_whisper

from harness.arrays import Array, Tensors
from harness.decoding.long_form import Keeper, Listener, LongForm, OpenWindow, Span
from harness.decoding.strategies import Forced, detector
from harness.errors import CannotCheckError
from harness.families.kinds.encoder_decoder import EncoderDecoderSplit
from harness.families.kinds.family import Model
from harness.families.kinds.long_form_watch import LongFormWatch
from harness.recording import Attempt, Call
from harness.results import Segment
from harness.specs import LONG_FORM_SETTINGS
from harness.trace import Transcript

# Features of longer clips are computed in parts, as the spectrum of an hour takes gigabytes.
_FRAMES_AT_ONCE = 30_000
_OVERLAP = 2
# A log-mel spectrum is cut off this far below its peak.
_RANGE = 2.0
_SECONDS_PER_POSITION = 0.02


class LongFormFamily(EncoderDecoderSplit):
    own_settings: tuple[str, ...] = LONG_FORM_SETTINGS

    def _setting(self, name: str) -> Any:
        return getattr(self.generation_config, name, None)

    def with_generate(self, **generate: Any) -> Self:
        return self.with_settings(replace(self.settings, generate=self.settings.generate | generate))

    @property
    def window_frames(self) -> int:
        return int(2 * self.config.max_source_positions)

    @property
    def gives_timestamps(self) -> bool:
        return bool(self._setting("return_timestamps"))

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        """Those of the long-form settings that are on."""
        given = {name: self._setting(name) for name in LONG_FORM_SETTINGS}
        # generate() takes the temperature from its arguments alone.
        given["temperature"] = self.settings.generate.get("temperature") or None
        if self.settings.prompt and not given["prompt_ids"]:
            given["prompt_ids"] = self.tokenizer.get_prompt_ids(self.settings.prompt).tolist()
        return {name: value for name, value in given.items() if value is not None and value is not False}

    def check_settings(self) -> None:
        super().check_settings()
        given = self._arguments
        if "no_speech_threshold" in given and "logprob_threshold" not in given:
            raise CannotCheckError("generate.no_speech_threshold: transformers also needs `logprob_threshold` for it.")
        if given.get("prompt_condition_type") == "all-segments" and "condition_on_prev_tokens" not in given:
            raise CannotCheckError("generate.prompt_condition_type: 'all-segments' needs `condition_on_prev_tokens`.")

    def needs_long_form(self, samples: Array) -> bool:
        return bool(self._arguments) or len(samples) // self.extractor.hop_length > self.window_frames

    def has_segments(self, path: list[int]) -> bool:
        """Two timestamps in a row make `generate()` go on to another window, even if none were asked for."""
        return any(min(pair) >= self._first_timestamp for pair in pairwise(path))

    @property
    def _first_timestamp(self) -> int:
        return int(self._setting("no_timestamps_token_id") or self.config.vocab_size) + 1

    def timestamp_config(self) -> Any:
        can = self._setting("no_timestamps_token_id") is not None
        return self.generation_config if can and self._setting("return_timestamps") else None

    def for_clip(self, frames: int) -> Self:
        return self.with_generate(return_timestamps=True) if frames > self.window_frames else self

    def for_call(self, call: Call) -> Self:
        return self._for_attempt(call.attempt) if call.attempt else self

    @cached_property
    def _by_attempt(self) -> dict[tuple[int, int, int], Self]:
        return {}

    def _for_attempt(self, attempt: Attempt) -> Self:
        if (key := (attempt.frames, attempt.beams, attempt.limit)) not in self._by_attempt:
            family = self.for_clip(attempt.frames)
            self._by_attempt[key] = family.with_generate(num_beams=attempt.beams, max_new_tokens=attempt.limit)
        return self._by_attempt[key]

    def clip_features(self, samples: Array) -> tuple[Array, int]:
        """Of the whole clip, and how many of their frames are not padding."""
        extract = partial(self.extractor, sampling_rate=self.sample_rate, return_tensors="np")
        hop = self.extractor.hop_length
        if (frames := len(samples) // hop) <= self.window_frames:
            batch = extract(samples, return_attention_mask=True)
            return batch["input_features"], int(batch["attention_mask"].sum())
        features = np.empty((1, self.extractor.feature_size, frames), np.float32)
        for start in range(0, frames, _FRAMES_AT_ONCE):
            before, end = min(start, _OVERLAP), min(start + _FRAMES_AT_ONCE, frames)
            part = samples[(start - before) * hop : (end + _OVERLAP) * hop]
            spectrum = extract(part, truncation=False, padding="longest")["input_features"]
            features[..., start:end] = spectrum[..., before : before + end - start]
        return np.maximum(features, features.max() - _RANGE, out=features), frames

    def window_at(self, features: Array, seek: int) -> Tensors:
        part = features[..., seek : seek + self.window_frames]
        return {"input_features": np.pad(part, ((0, 0), (0, 0), (0, self.window_frames - part.shape[-1])))}

    @cached_property
    def long_form(self) -> LongForm:
        given, banned = self._arguments, self.rules.suppress_tokens
        temperature = given.get("temperature", 0.0)
        return LongForm(
            decoding_for=lambda attempt: self._for_attempt(attempt).decoding,
            window=self.window_frames,
            positions=self.config.max_target_positions,
            vocabulary=self.config.vocab_size,
            first_timestamp=self._first_timestamp,
            # Older configs name it only by its place among the banned tokens.
            previous_text_token=self._setting("prev_sot_token_id") or (banned[-2] if len(banned) > 1 else None),
            beams=self.rules.num_beams,
            max_length=self._setting("max_length") or 20,
            max_new_tokens=self._setting("max_new_tokens"),
            temperatures=temperature if isinstance(temperature, list) else [temperature],
            top_k=50 if self._setting("top_k") is None else self._setting("top_k"),
            top_p=self._setting("top_p") or 1.0,
            prompt_ids=given.get("prompt_ids", []),
            prompts_every_window=given.get("prompt_condition_type") == "all-segments",
            conditions_on_previous="condition_on_prev_tokens" in given,
            no_speech_threshold=given.get("no_speech_threshold"),
            logprob_threshold=given.get("logprob_threshold"),
            compression_ratio_threshold=given.get("compression_ratio_threshold"),
        )

    def decode_long(self, frames: tuple[int, int], open_window: OpenWindow, listener: Listener) -> Transcript:
        """By our own strategy, over any runtime."""
        family = self.for_clip(frames[0])

        def start_ids(model: Forced) -> list[int]:
            return family.prompt(detector(model))

        return self._transcript(family.long_form.decode(frames, open_window, start_ids, listener), frames[0])

    def generate_long(self, model: Model, features: Array, audible_frames: int, listener: Listener) -> Transcript:
        """By stock `generate()`."""
        family = self.for_clip(frames := features.shape[-1])
        arguments = {"temperature": 0.0, "language": self.generate_arguments()["language"]} | family._arguments
        if "prompt_ids" in arguments:
            arguments["prompt_ids"] = torch.tensor(arguments["prompt_ids"], device=model.device)
        mask = torch.arange(frames, device=model.device)[None] < audible_frames
        model.generation_config = copy.deepcopy(family.generation_config)
        with LongFormWatch(family._for_attempt, model, (frames, audible_frames), listener).watching():
            result = model.generate(
                torch.as_tensor(features, dtype=model.dtype, device=model.device),
                attention_mask=mask.long(),
                return_dict_in_generate=False,
                return_segments=True,
                **arguments,
            )
        spans = [Span(float(one["start"]), float(one["end"]), one["tokens"].tolist()) for one in result["segments"][0]]
        return self._transcript(spans, frames)

    def text_from(self, model: Model, features: Array) -> str:
        """By stock `generate()`, from features of any length. Some runtimes feed less than a window."""
        if (frames := features.shape[-1]) >= self.window_frames:
            return self.generate_long(model, features, frames, Keeper(lambda _: None)).text
        table, full = model.get_encoder().embed_positions, model.config.max_source_positions
        model.config.max_source_positions = table.num_embeddings = positions = frames // 2
        try:
            return self.text(self.generate(model, {"input_features": features[..., : 2 * positions]}).path)
        finally:
            model.config.max_source_positions = table.num_embeddings = full

    def _transcript(self, spans: list[Span], frames: int) -> Transcript:
        return Transcript(
            text=self.text([token for span in spans for token in span.tokens]),
            segments=[Segment(start=round(a, 2), end=round(b, 2), text=self.text(tokens)) for a, b, tokens in spans],
            is_long=frames > self.window_frames,
            is_timed=any(token >= self._first_timestamp for span in spans for token in span.tokens[1:]),
        )

    @property
    def alignment_heads(self) -> list[list[int]]:
        """The layer and number of each head that times the tokens, if the suite asks for such times."""
        return (self._setting("alignment_heads") or []) if self._setting("return_token_timestamps") else []

    @property
    def gives_attentions(self) -> bool:
        return bool(self._setting("return_token_timestamps"))

    def add_times(self, call: Call, attention: Array) -> None:
        """From the attention [heads, tokens, positions] with which each token but the last is read."""
        assert call.attempt
        call.times = [0.0]
        if not attention.shape[1]:
            return
        audible = slice((call.attempt.audible_frames - call.attempt.seek) // 2)
        # transformers cuts twice, which matters for a window that starts in the padding.
        attention = attention[..., audible][..., audible]
        with np.errstate(invalid="ignore"):
            scores = (attention - attention.mean(axis=1, keepdims=True)) / attention.std(axis=1, keepdims=True)
        if scores.shape[-1] > (reach := self.config.median_filter_width // 2):
            padded = np.pad(scores, ((0, 0), (0, 0), (reach, reach)), "reflect")
            scores = np.median(np.lib.stride_tricks.sliding_window_view(padded, 2 * reach + 1, axis=-1), axis=-1)
        call.alignment = scores.mean(axis=0)
        tokens, positions = generation_whisper._dynamic_time_warping(-call.alignment.astype(np.float64))
        starts = positions[np.diff(tokens, prepend=tokens[0] - 1) > 0] * _SECONDS_PER_POSITION
        call.times = [round(float(time), 2) for time in (*starts, starts[-1])]
