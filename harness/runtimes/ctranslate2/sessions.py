"""One input in CTranslate2. It takes a path as a prefix, and gives the logits of each cached step along it."""

from typing import Any

import ctranslate2
import numpy as np

from harness.arrays import Array, Tensors
from harness.crashes import enter_stage
from harness.decoding.rules import Rules, Search
from harness.families.kinds.family import Family
from harness.recording import HIDDEN
from harness.runtimes.ctranslate2.files import Folder
from harness.runtimes.offers import NotApplicableError, Session

# Under these rules alone, its greedy search chooses what generate() does.
_RULES_ALIKE = {"eos_token_id", "suppress_tokens", "length_penalty", "early_stopping", "renormalize_logits"}
_WHISPER_RULES_ALIKE = {*_RULES_ALIKE, "begin_suppress_tokens"}
_TEXT_RULES_ALIKE = {
    *_RULES_ALIKE, "bad_words_ids", "min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"
}  # fmt: skip


def searches_otherwise(rules: Rules, is_whisper: bool) -> bool:
    """Its beams stop and are ranked in another way, and its penalties do not count the prompt."""
    return bool(
        set(rules.model_dump(exclude_defaults=True)) - (_WHISPER_RULES_ALIKE if is_whisper else _TEXT_RULES_ALIKE)
    )


def _storage(array: Array) -> Any:
    return ctranslate2.StorageView.from_array(np.ascontiguousarray(array, np.float32))


def _array(storage: Any) -> Array:
    floats = storage.to(ctranslate2.DataType.float32)
    return np.array(floats if floats.device == "cpu" else floats.to_device(ctranslate2.Device.cpu))


def _logits(results: list[Any]) -> Array:
    return np.array([[_array(step) for step in result.logits[0]] for result in results])


def _search_options(rules: Rules) -> dict[str, Any]:
    names = ("length_penalty", "repetition_penalty", "no_repeat_ngram_size")
    return {"beam_size": rules.num_beams} | {name: getattr(rules, name) for name in names}


class WhisperSession(Session):
    files = ("model.bin",)

    def __init__(self, model: Any, folder: Folder, features: Tensors, encoded: Tensors | None) -> None:
        enter_stage("encoder")
        self._model = model
        self._start, self._end = folder.ids["<|startoftranscript|>"], folder.ids["<|endoftext|>"]
        self._no_timestamps = folder.ids["<|notimestamps|>"]
        hidden = encoded[HIDDEN] if encoded else _array(model.encode(_storage(features["input_features"])))
        self.encoded = {HIDDEN: hidden}

    def _generate(self, ids: list[int], steps: int, **options: Any) -> list[Any]:
        # It takes at most half of `max_length` steps, and counts its prompt towards the whole.
        length = max(2 * steps, self._prompt_length(ids) - 1 + steps)
        hidden = self.encoded[HIDDEN]
        return list(self._model.generate(_storage(hidden), [ids] * len(hidden), max_length=length, **options))

    def _prompt_length(self, ids: list[int]) -> int:
        """To CTranslate2, the prompt ends with the markers that follow the start token. The rest is a prefix."""
        after = range(ids.index(self._start), len(ids))
        return next((place for place in after if not self._start <= ids[place] <= self._no_timestamps), len(ids))

    def logits(self, prompt: list[int], path: list[int]) -> Array:
        enter_stage("prefill", 0)
        # The last token is never read. As a word, it keeps the rules for timestamps off the last step.
        ids = [*prompt, *path[:-1], 0]
        if (known := self._prompt_length(ids)) > len(prompt):
            return np.concatenate([self.logits(prompt, [0]), self.logits(prompt + path[:1], path[1:])], axis=1)
        if ids[known - 1] != self._no_timestamps:
            self.unscored = [self._no_timestamps]
        free = {"suppress_tokens": [], "suppress_blank": False}
        return _logits(self._generate(ids, len(ids) - known, beam_size=1, return_logits_vocab=True, **free))[
            :, -len(path) :
        ]

    def search(self, search: Search, temperature: float = 0.0) -> list[int]:
        enter_stage("rules")
        rules, prompt, options = search.rules, search.prompt, _search_options(search.rules)
        if temperature:
            ctranslate2.set_random_seed(0)
            options |= {"sampling_topk": 0, "sampling_temperature": temperature}
        if search.timestamps:
            latest = getattr(search.timestamps, "max_initial_timestamp_index", None)
            options["max_initial_timestamp_index"] = self.encoded[HIDDEN].shape[1] if latest is None else latest
        prefix = len(prompt) - self._prompt_length(prompt)
        (result,) = self._generate(
            prompt,
            prefix + search.limit,
            suppress_tokens=rules.suppress_tokens,
            suppress_blank=bool(rules.begin_suppress_tokens),
            **options,
        )
        path: list[int] = result.sequences_ids[0][prefix:]
        return path if len(path) >= search.limit else [*path, self._end]


class TextSession(Session):
    """It takes tokens by their text, as the tokenizer spells them, and does not show its encoder's output."""

    files = ("model.bin",)

    def __init__(self, model: Any, folder: Folder, family: Family, features: Tensors) -> None:
        self._model, self._folder, self._tokenizer = model, folder, family.tokenizer
        rows = zip(features["input_ids"], features["attention_mask"], strict=True)
        self._sources = [self._tokenizer.convert_ids_to_tokens(ids[mask > 0].tolist()) for ids, mask in rows]
        self.encoded = {}
        if folder.weights.starts_from_zeros and self._tokenizer.pad_token_id == len(folder.tokens):
            self.unscored = [len(folder.tokens)]

    def _spelt(self, ids: list[int]) -> list[str]:
        return [self._folder.tokens[number] for number in ids]

    def _implied(self) -> int:
        """How many tokens of the prompt it puts in by itself."""
        return int(self._folder.config.get("decoder_start_token") is not None)

    def _translate(self, prefix: list[int], steps: int, **options: Any) -> list[Any]:
        prefixes = [self._spelt(prefix)] * len(self._sources)
        options |= {"max_input_length": 0, "max_decoding_length": steps, "return_end_token": True}
        return list(self._model.translate_batch(self._sources, prefixes, **options))

    def logits(self, prompt: list[int], path: list[int]) -> Array:
        enter_stage("prefill", 0)
        ids = prompt + path[:-1]
        results = self._translate(
            [*ids[self._implied() :], 0], len(ids), beam_size=1, min_decoding_length=0, return_logits_vocab=True
        )
        if not all(result.logits for result in results):
            raise NotApplicableError("CTranslate2 does not run the model on an empty text")
        banned = np.finfo(np.float32).min
        return np.pad(
            _logits(results)[:, -len(path) :], ((0, 0), (0, 0), (0, len(self.unscored))), constant_values=banned
        )

    def search(self, search: Search, temperature: float = 0.0) -> list[int]:
        enter_stage("rules")
        rules, before = search.rules, len(search.prompt) - 1
        is_forced = rules.forced_bos_token_id is not None and not before
        banned = [words for words in rules.bad_words_ids if words != rules.eos_token_id]
        banned += [[token] for token in rules.suppress_tokens]
        (result,) = self._translate(
            search.prompt[self._implied() :] + [rules.forced_bos_token_id or 0] * is_forced,
            max(before + search.limit - bool(rules.forced_eos_token_id), 1),
            min_decoding_length=min(before + rules.least_new_tokens(len(search.prompt)), search.limit - 1),
            suppress_sequences=[self._spelt(words) for words in banned if max(words) < len(self._folder.tokens)],
            **_search_options(rules),
        )
        path = [self._folder.ids[token] for token in result.hypotheses[0][before:]]
        return path if path and search.ends(path) else path + rules.forced_eos_token_id[:1]
