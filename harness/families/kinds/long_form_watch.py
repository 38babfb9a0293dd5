"""Records the windows and retries of Whisper's stock `generate()`, which returns only the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import GenerationMixin
from transformers.models.whisper import generation_whisper

from harness.arrays import Array
from harness.decoding.long_form import Listener
from harness.families.kinds.family import Model, to_array
from harness.families.kinds.generative import GenerativeFamily
from harness.recording import Attempt, Call, Outcome


class LongFormWatch:
    """Passes each call that stock `generate()` makes for a clip to a listener, and changes none of its decisions."""

    def __init__(
        self,
        family_for: Callable[[Attempt], GenerativeFamily],
        model: Model,
        frames: tuple[int, int],
        listener: Listener,
    ) -> None:
        self._family_for, self._model, self._frames, self._listener = family_for, model, frames, listener
        self._stock: Any = (
            GenerationMixin.generate,
            model.generate_with_fallback,
            generation_whisper._dynamic_time_warping,
        )
        self._seek = 0
        self._last: Call | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            patch.object(GenerationMixin, "generate", self._attempt),
            patch.object(self._model, "generate_with_fallback", self._window),
            patch.object(generation_whisper, "_dynamic_time_warping", self._align),
            patch.object(
                self._model, "_extract_token_timestamps", partial(self._time, self._model._extract_token_timestamps)
            ),
        ):
            yield

    def _pass_on(self, outcome: Outcome) -> None:
        call, self._last = self._last, None
        if call:
            call.outcome = outcome
            self._listener.keep(call, None)

    def _window(self, **arguments: Any) -> Any:
        self._seek = int(arguments["seek"][0])
        _, outputs, is_skipped, *_ = result = self._stock[1](**arguments)
        self._pass_on("skip" if is_skipped[0] else "keep")
        # generate() would keep these for every window of the clip.
        for name in set(outputs[0]) - {"sequences", "token_timestamps"}:
            del outputs[0][name]
        return result

    def _attempt(self, segment: torch.Tensor, logits_processor: Any, **arguments: Any) -> Any:
        self._pass_on("retry")
        config, prompt = arguments["generation_config"], arguments["decoder_input_ids"][0]
        limit = config.max_new_tokens or config.max_length - len(prompt)
        temperature = config.temperature if config.do_sample else 0.0
        attempt = Attempt(self._seek, *self._frames, temperature, config.num_beams or 1, limit)
        generate = partial(self._stock[0], self._model, segment, **arguments)
        features = {"input_features": to_array(segment)}
        with _drawing(self._listener.sampled_path(attempt) if temperature else None, seed=self._seek):
            call, result = self._family_for(attempt).watched(self._model, features, generate, logits_processor or ())
        no_speech = (one.no_speech_prob[0] for one in logits_processor or () if hasattr(one, "no_speech_prob"))
        self._last = replace(
            call, attempt=attempt, no_speech=float(next(no_speech, 0)), rivals=[] if temperature else call.rivals
        )
        return result

    def _align(self, costs: Array) -> Any:
        if self._last:
            self._last.alignment = -costs.astype(np.float32)
        return self._stock[2](costs)

    def _time(self, stock: Callable[..., torch.Tensor], *arguments: Any, **options: Any) -> torch.Tensor:
        times = stock(*arguments, **options)
        assert self._last
        self._last.times = [round(time, 2) for time in times[0, len(self._last.prompt) :].tolist()]
        return times


@contextmanager
def _drawing(path: list[int] | None, seed: int) -> Iterator[None]:
    """Sampling takes the tokens of `path`, or else draws the same in every run."""
    torch.manual_seed(seed)
    tokens, stock = iter(path or ()), torch.multinomial

    def draw(shares: torch.Tensor, num_samples: int) -> torch.Tensor:
        return (
            stock(shares, num_samples) if (token := next(tokens, None)) is None else shares.new_tensor([[token]]).long()
        )

    with patch.object(torch, "multinomial", draw):
        yield
