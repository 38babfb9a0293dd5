"""Models that `generate()` decodes token by token."""

import copy
from abc import abstractmethod
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from transformers import GenerationConfig

from harness.arrays import Array, Tensors
from harness.decoding.rules import Rules, Search, check_values, invalid_settings, unsupported_settings
from harness.errors import CannotCheckError
from harness.families.kinds.family import Family, Model, Output, captured_outputs, reading, to_array, to_torch
from harness.graphs.layouts.driver import Anatomy
from harness.trace import Conduct, Stop
from harness.wording import nearest

DEFAULT_NEW_TOKENS = 256
_STOCK_MAX_LENGTH = 20
_PROBE_TEXT = " The old ferry left at nine, and we watched its lights until the rain came."


def _sets_a_length(config: Any) -> bool:
    return config.max_new_tokens is not None or config.max_length not in (None, _STOCK_MAX_LENGTH)


class GenerativeFamily(Family):
    own_settings: tuple[str, ...] = ()
    """Keys of `generate` that only this architecture has."""

    @property
    def positions(self) -> int | None:
        """The longest sequence that the decoder has positions for."""
        return getattr(self.config.get_text_config(decoder=True), "max_position_embeddings", None)

    @cached_property
    def _reference_config(self) -> Any:
        if (self.folder / "generation_config.json").exists():
            return _generation_config(self.folder)
        return GenerationConfig.from_pretrained(self.folder, "config.json", _from_model_config=True)

    @cached_property
    def file_config(self) -> Any:
        own = self.own.generation
        return _updated(_generation_config(own) if own else self._reference_config, self.own.stated.rules)

    @cached_property
    def overrides(self) -> dict[str, Any]:
        known = [name for name in vars(GenerationConfig()) if not name.startswith("_")] + [*self.own_settings]
        for name in self.settings.generate:
            if name not in known:
                raise CannotCheckError(f"generate.{name}: unknown setting{nearest(name, known)}")
        check_values(self.settings.generate)
        overrides = self.settings.generate | {"do_sample": False, "num_return_sequences": 1}
        if "max_length" in overrides:
            return {"max_new_tokens": None} | overrides
        if "max_new_tokens" not in overrides and not _sets_a_length(self._reference_config):
            # generate() would stop after 20 tokens, and the gate would check only the start of each clip.
            overrides["max_new_tokens"] = min(DEFAULT_NEW_TOKENS, (self.positions or 10**6) - 1)
        return overrides

    @cached_property
    def generation_config(self) -> Any:
        return _updated(self.file_config, self.overrides)

    @cached_property
    def rules(self) -> Rules:
        try:
            return Rules.of(self.generation_config)
        except ValidationError as error:
            raise invalid_settings(
                error, f"{(self.own.generation or self.folder) / 'generation_config.json'}: "
            ) from None

    def check_settings(self) -> None:
        _ = self.rules

    def unsupported(self) -> list[str]:
        """The settings in force that our loop does not implement."""
        return unsupported_settings(self.generation_config)

    @property
    def beams(self) -> int:
        return self.rules.num_beams

    @property
    @abstractmethod
    def cache_shape(self) -> tuple[int, int]:
        """Key/value heads and head size."""

    def anatomy(self) -> Anatomy:
        if unsupported := self.unsupported():
            raise CannotCheckError(
                f"our decode loop does not implement {', '.join(unsupported)}. Turn it off in `generate`, "
                "or check only `merged` and whole runtimes."
            )
        return Anatomy(self.cache_shape, self.positions)

    def new_token_limit(self, config: Any, prompt_length: int) -> int:
        if config.max_new_tokens is not None:
            return int(config.max_new_tokens)
        return int(config.max_length or _STOCK_MAX_LENGTH + prompt_length) - prompt_length

    def search(self, features: Tensors, prompt: list[int]) -> Search:
        ids = self.full_prompt(features, prompt)
        limit = self.new_token_limit(self.generation_config, len(ids))
        return Search(self.rules, ids, limit, features.get("input_ids"))

    def full_prompt(self, features: Tensors, prompt: list[int]) -> list[int]:
        """The prompt as the logit rules see it."""
        return prompt

    def conduct(self) -> Conduct:
        prompt = self.prompt(self.settings.language)
        vocabulary = self.config.get_text_config(decoder=True).vocab_size

        def effect(config: Any) -> dict[str, Any]:
            unsupported = {name: str(getattr(config, name)) for name in unsupported_settings(config)}
            limit = self.new_token_limit(config, len(prompt)) if _sets_a_length(config) else None
            return Rules.of(config).effect(vocabulary, len(prompt)) | unsupported | {"length limit": limit}

        rules = effect(self.generation_config) | {"length limit": self.search({}, prompt).limit}
        return Conduct(rules=rules, file_rules=effect(self.file_config), prompts={"the prompt": prompt})

    def notes(self) -> list[str]:
        notes = []
        if self.file_config.do_sample or self.settings.generate.get("do_sample"):
            notes.append("Sampling is on in the settings and was turned off for the comparison.")
        if self.overrides.get("max_new_tokens") and "max_new_tokens" not in self.settings.generate:
            notes.append(f"The model sets no length limit, so {self.overrides['max_new_tokens']} new tokens is used.")
        return notes

    def stop(self, path: list[int]) -> Stop:
        return "eos" if path and path[-1] in self.rules.eos_token_id else "length"

    def forced_path(self, features: Tensors, prompt: list[int], steps: int | None) -> list[int]:
        search = self.search(features, prompt)
        limit = min(search.limit, (self.positions or 10**6) - len(search.prompt), steps or 1024)
        words = self.tokenizer(text_target=_PROBE_TEXT, add_special_tokens=False)["input_ids"]
        return list(islice(cycle(words), max(limit, 1)))

    def best_path(self, features: Tensors, prompt: list[int], path: list[int], logits: Array) -> list[int] | None:
        if self.beams > 1 or self.unsupported():
            return None
        return path if self.search(features, prompt).follows(path, logits[0]) else None

    def generate_arguments(self, language: str | None) -> dict[str, Any]:
        return {}

    def model_inputs(self, features: Tensors, model: Model) -> dict[str, torch.Tensor]:
        return to_torch(features, model)

    @abstractmethod
    def split(self, features: Tensors, sequence: list[int], steps: int) -> tuple[list[int], list[int]]:
        """The prompt and the generated ids of a sequence that took at most `steps` steps."""

    def canonical(self, encoded: Array, features: Tensors) -> Array:
        """The encoder's output as the decoder is given it."""
        return encoded

    def generate(self, model: Model, features: Tensors, language: str | None) -> Output:
        greedy = self.beams == 1
        model.generation_config = copy.deepcopy(self.generation_config)
        with captured_outputs(self.encoder_modules(model)) as encoded:
            result = model.generate(
                **self.model_inputs(features, model),
                **self.generate_arguments(language),
                return_dict_in_generate=True,
                output_logits=greedy,
                output_scores=greedy,
            )
        steps = len(result.logits) if greedy else int((result.beam_indices[0] >= 0).sum())
        prompt, path = self.split(features, result.sequences[0].tolist(), steps)
        hidden = self.canonical(encoded[-1][:1], features) if encoded else None
        if not greedy:
            return Output(self.force(model, features, prompt, path, hidden).logits, hidden, prompt, path)
        logits, scores = (to_array(torch.stack(list(rows), dim=1)) for rows in (result.logits, result.scores))
        return Output(logits, hidden, prompt, path, scores[0])


def _updated(config: Any, settings: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    vars(config).update(settings)
    return config


def _generation_config(folder: Path) -> Any:
    with reading(folder, "generation_config.json"):
        return GenerationConfig.from_pretrained(folder)
