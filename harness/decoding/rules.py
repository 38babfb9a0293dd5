"""A generation config as rules: which tokens may follow, and when to stop."""

import copy
import json
import math
from itertools import takewhile
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from transformers.generation import logits_process

from harness.arrays import Array, log_softmax
from harness.errors import CannotCheckError

# These change how generate() gets its result, or what it returns beside it, and not the tokens.
_NO_EFFECT = {
    "transformers_version", "use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "continuous_batching_config", "low_memory", "prefill_chunk_size", "output_attentions",
    "output_hidden_states", "output_scores", "output_logits", "pad_token_id",
}  # fmt: skip
_IN_THE_PROMPT_OR_LIMIT = {"bos_token_id", "decoder_start_token_id", "max_length", "max_new_tokens"}
_OF_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
# Speculative decoding gives the tokens of plain decoding, and a dict holds the same ones. Our loop needs neither.
_SAME_TOKENS = ("assistant", "prompt_lookup", "max_matching_ngram", "lookbehind", "speculation", "return_dict")
_OFF = {"guidance_scale": 1, "penalty_alpha": 0}

Ids = Annotated[list[int], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]


def other_settings(config: Any) -> dict[str, JsonValue]:
    """Every setting that is on, may change the tokens, and is not one of `Rules`."""
    ignored = {*Rules.model_fields, *_NO_EFFECT, *_IN_THE_PROMPT_OR_LIMIT, *(() if config.do_sample else _OF_SAMPLING)}
    if config.cache_implementation != "quantized":
        ignored.add("cache_implementation")
    defaults = config._get_default_generation_params() | _OFF
    return {
        name: value if isinstance(value, int | float | str | list) else str(value)
        for name, value in vars(config).items()
        if not (name in ignored or name.startswith("_") or value is None or value is False)
        if value != defaults.get(name)
    }


def unsupported_settings(config: Any) -> list[str]:
    """Those of transformers' own settings that are on, and that our loop does not implement."""
    stock = vars(type(config)())
    return sorted(name for name in other_settings(config) if name in stock and not any(s in name for s in _SAME_TOKENS))


class Rules(BaseModel):
    """The settings that our loop implements, under transformers' names and with its defaults."""

    eos_token_id: Ids = []
    do_sample: bool = False
    num_beams: PositiveInt = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    sequence_bias: list[tuple[list[int], float]] = []
    repetition_penalty: PositiveFloat = 1.0
    encoder_repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: list[list[int]] = []
    min_length: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Ids = []
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []

    @classmethod
    def of(cls, config: Any) -> "Rules":
        return cls(**{name: value for name in cls.model_fields if (value := getattr(config, name)) is not None})

    def least_new_tokens(self, prompt_length: int) -> int:
        return max(self.min_length - prompt_length, 0) if self.min_new_tokens is None else self.min_new_tokens

    def effect(self, vocabulary: int, prompt_length: int) -> dict[str, JsonValue]:
        """Equal for two sets of rules that decode alike, however they are spelt."""
        single = {words[0] for words in self.bad_words_ids if len(words) == 1} - set(self.eos_token_id)
        banned = {token for token in single | set(self.suppress_tokens) if 0 <= token < vocabulary}
        effect = self.model_dump(mode="json", exclude={"min_length", "remove_invalid_values"})
        effect |= {
            "eos_token_id": sorted(set(self.eos_token_id)),
            "forced_eos_token_id": sorted(set(self.forced_eos_token_id)),
            "suppress_tokens": sorted(banned),
            "begin_suppress_tokens": sorted(set(self.begin_suppress_tokens) - banned),
            "bad_words_ids": sorted(map(list, {tuple(words) for words in self.bad_words_ids if len(words) > 1})),
            "sequence_bias": sorted(effect["sequence_bias"]),
            "min_new_tokens": self.least_new_tokens(prompt_length),
        }
        if self.num_beams == 1:
            effect |= {"length_penalty": 1.0, "early_stopping": False, "renormalize_logits": False}
        return effect


class _Typed(Rules):
    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt | None = None
    temperature: NonNegativeFloat | Annotated[list[NonNegativeFloat], Field(min_length=1)] | None = None
    return_timestamps: bool | None = None
    return_token_timestamps: bool | None = None
    condition_on_prev_tokens: bool | None = None
    prompt_ids: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    prompt_condition_type: Literal["first-segment", "all-segments"] | None = None
    no_speech_threshold: float | None = None
    logprob_threshold: float | None = None
    compression_ratio_threshold: float | None = None


def check_values(settings: dict[str, Any]) -> None:
    """A suite's own, strictly: generate() takes "2" or 2.5 for a count, and fails later or rounds it its own way."""
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        _Typed.model_validate_json(json.dumps(given, default=str), strict=True)
    except ValidationError as error:
        raise invalid_settings(error, "generate.") from None


def invalid_settings(error: ValidationError, place: str) -> CannotCheckError:
    problems = {one["loc"][0]: f"{one['msg']}, not {one['input']!r}" for one in reversed(error.errors())}
    return CannotCheckError("\n".join(f"{place}{name}: {problem}" for name, problem in problems.items()))


class Search:
    """The rules applied to one prompt."""

    def __init__(
        self, rules: Rules, prompt: list[int], limit: int, source: Array | None, timestamps: Any = None
    ) -> None:
        """`timestamps` is a generation config, if Whisper's timestamp rules apply."""
        self.rules = rules
        self.prompt = prompt
        self.limit = limit
        """The most new tokens."""
        self._source, self.timestamps = source, timestamps
        self._processors = _processors(rules, len(prompt), limit, source, timestamps)

    def scores(self, paths: list[list[int]], logits: Array) -> Array:
        """[paths, vocabulary] after the rules."""
        ids = torch.tensor([self.prompt + path for path in paths])
        scores = torch.from_numpy(np.array(logits, np.float32))
        for process in self._processors:
            scores = process(ids, scores)
        return scores.numpy()

    def best(self, path: list[int], logits: Array) -> int:
        return int(self.scores([path], logits[None])[0].argmax())

    def timestamp_gap(self, path: list[int], logits: Array, tokens: tuple[int, int]) -> float:
        """Between a timestamp and a word: all timestamps together are held against the best word."""
        first = self.timestamps.no_timestamps_token_id + 1 if self.timestamps else 0
        if not min(tokens) < first <= max(tokens):
            return math.inf
        without_that_rule = copy.copy(self.timestamps)
        without_that_rule._detect_timestamp_from_logprob = False
        scores = Search(self.rules, self.prompt, self.limit, self._source, without_that_rule).scores(
            [path], logits[None]
        )[0]
        if (
            tokens[0] not in (best := (scores[:first].argmax(), first + scores[first:].argmax()))
            or tokens[1] not in best
        ):
            return math.inf
        return abs(float(np.logaddexp.reduce(scores[first:]) - scores[:first].max()))

    def beam_gap(self, one: tuple[list[int], Array], other: tuple[list[int], Array]) -> float:
        """How far apart beam search ranks two results, each a path and its logits, in the units of one logit."""

        def score(path: list[int], logits: Array) -> float:
            steps = [self.scores([path[:step]], log_softmax(logits[step][None]))[0, i] for step, i in enumerate(path)]
            is_whole = all(self.ends(path[: step + 1]) == (step + 1 == len(path)) for step in range(len(path)))
            return float(np.sum(steps, dtype=np.float64)) / len(path) ** penalty if path and is_whole else -math.inf

        penalty, longest = self.rules.length_penalty, max(len(one[0]), len(other[0]))
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one[0], other[0], strict=False))))
        # A score is a sum over steps, whose rounding errors add up as a random walk does.
        return float(abs(score(*one) - score(*other)) * longest**penalty / math.sqrt(max(longest - shared, 1)))

    def ends(self, path: list[int]) -> bool:
        return path[-1] in self.rules.eos_token_id or len(path) >= self.limit

    def follows(self, path: list[int], logits: Array) -> bool:
        """Whether greedy decoding with these logits gives exactly this path."""
        return all(
            self.best(path[:step], logits[step]) == token and self.ends(path[: step + 1]) == (step + 1 == len(path))
            for step, token in enumerate(path)
        )


def _processors(rules: Rules, start: int, limit: int, source: Array | None, timestamps: Any) -> list[Any]:
    """In the order in which generate() applies them."""
    stock: Any = logits_process  # Its annotations reject the arguments that generate() itself passes.
    eos = torch.tensor(rules.eos_token_id, dtype=torch.long)
    steps: list[Any] = []
    if rules.sequence_bias:
        steps.append(stock.SequenceBiasLogitsProcessor({tuple(ids): bias for ids, bias in rules.sequence_bias}))
    if source is not None and rules.encoder_repetition_penalty != 1:
        rows = torch.tensor(source[:1])
        steps.append(stock.EncoderRepetitionPenaltyLogitsProcessor(rules.encoder_repetition_penalty, rows))
    if rules.repetition_penalty != 1:
        steps.append(stock.RepetitionPenaltyLogitsProcessor(rules.repetition_penalty))
    if rules.no_repeat_ngram_size:
        steps.append(stock.NoRepeatNGramLogitsProcessor(rules.no_repeat_ngram_size))
    if source is not None and rules.encoder_no_repeat_ngram_size:
        rows = torch.tensor(source[:1])
        steps.append(stock.EncoderNoRepeatNGramLogitsProcessor(rules.encoder_no_repeat_ngram_size, rows))
    if rules.bad_words_ids:
        steps.append(stock.NoBadWordsLogitsProcessor(rules.bad_words_ids, eos))
    if least := rules.least_new_tokens(start):
        steps.append(stock.MinLengthLogitsProcessor(start + least, eos))
    if rules.forced_bos_token_id is not None:
        steps.append(stock.ForcedBOSTokenLogitsProcessor(rules.forced_bos_token_id))
    if rules.forced_eos_token_id:
        steps.append(stock.ForcedEOSTokenLogitsProcessor(start + limit, rules.forced_eos_token_id))
    if rules.remove_invalid_values:
        steps.append(stock.InfNanRemoveLogitsProcessor())
    if rules.exponential_decay_length_penalty:
        steps.append(stock.ExponentialDecayLengthPenalty(rules.exponential_decay_length_penalty, eos, start))
    if rules.suppress_tokens:
        steps.append(stock.SuppressTokensLogitsProcessor(rules.suppress_tokens))
    if rules.begin_suppress_tokens:
        begin = start + (start == 1 and rules.forced_bos_token_id is not None)
        steps.append(stock.SuppressTokensAtBeginLogitsProcessor(rules.begin_suppress_tokens, begin))
    if timestamps:
        steps.append(stock.WhisperTimeStampLogitsProcessor(timestamps, start))
    if rules.renormalize_logits:
        steps.append(stock.LogitNormalization())
    return steps
