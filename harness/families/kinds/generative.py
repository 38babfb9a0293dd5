"""Models that `generate()` decodes token by token."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from transformers import GenerationConfig, LogitsProcessorList

from harness.arrays import Array, Tensors
from harness.decoding.rules import Rules, Search, check_values, invalid_settings, other_settings, unsupported_settings
from harness.decoding.search import BeamWatch
from harness.decoding.strategies import Autoregressive, near_paths
from harness.errors import CannotCheckError, LanguageError
from harness.families.kinds.family import Family, Model, captured_outputs, to_array, to_torch
from harness.families.kinds.front_end import reading
from harness.families.kinds.languages import model_code
from harness.recording import Call, encoded_as
from harness.trace import DecodingRules
from harness.wording import nearest

DEFAULT_NEW_TOKENS = 256
_STOCK_MAX_LENGTH = 20
_DECODER_POSITIONS = (
    "max_decoder_position_embeddings", "max_target_positions", "max_text_positions", "max_position_embeddings",
)  # fmt: skip
_PROBE_TEXT = " The old ferry left at nine, and we watched its lights until the rain came."


def first_of(config: Any, *names: str) -> int | None:
    """Architectures have several names for one setting."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _sets_a_length(config: Any) -> bool:
    return config.max_new_tokens is not None or config.max_length not in (None, _STOCK_MAX_LENGTH)


class GenerativeFamily(Family):
    own_settings: tuple[str, ...] = ()
    """Keys of `generate` that only this architecture has."""
    prompt_settings: tuple[str, ...] = ()
    """Its keys of the generation config that make the prompt, and are compared through that."""
    idle_settings: tuple[str, ...] = ()
    """Its keys of the generation config that do nothing until `generate()` is asked for more than text."""

    @property
    def positions(self) -> int | None:
        """The longest sequence that the decoder has positions for."""
        return first_of(self.config.get_text_config(decoder=True), *_DECODER_POSITIONS)

    @cached_property
    def _reference_config(self) -> Any:
        return _generation_config(self.trained.generation or self.trained.config or self.folder)

    @cached_property
    def file_config(self) -> Any:
        own = self.own.files.generation
        return _updated(_generation_config(own) if own else self._reference_config, self.own.export_config.rules)

    def before_save(self, model: Model) -> None:
        if self.trained.generation not in (None, self.folder):
            model.generation_config = self._reference_config

    def language_settings(self) -> dict[str, Any]:
        """The generation settings that tell the model its language."""
        return {}

    def with_language(self, setting: str, ids: Mapping[str, int]) -> dict[str, Any]:
        """That setting, as the id of the case's language."""
        if not self.settings.language:
            return {}
        token = ids[model_code(self.settings.language, ids)]
        if self.settings.generate.get(setting, token) != token:
            raise LanguageError(f"generate.{setting} names another language than {self.settings.language!r}.")
        return {setting: token}

    def check_language(self) -> None:
        self.language_settings()

    @cached_property
    def overrides(self) -> dict[str, Any]:
        known = [name for name in vars(GenerationConfig()) if not name.startswith("_")] + [*self.own_settings]
        for name in self.settings.generate:
            if name not in known:
                raise CannotCheckError(f"generate.{name}: unknown setting{nearest(name, known)}")
        check_values(self.settings.generate)
        if isinstance(self.settings.generate.get("temperature"), list) and "temperature" not in self.own_settings:
            raise CannotCheckError("generate.temperature: only Whisper takes a list, to fall back on. Give one number.")
        overrides = self.settings.generate | self.language_settings() | {"do_sample": False, "num_return_sequences": 1}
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
                error, f"{(self.files.generation or self.folder) / 'generation_config.json'}: "
            ) from None

    def check_settings(self) -> None:
        _ = self.rules

    def unsupported(self) -> list[str]:
        """The settings in force that our loop does not implement."""
        return unsupported_settings(self.generation_config)

    @cached_property
    def decoding(self) -> Autoregressive:
        return Autoregressive(self.rules, self.search, self.unsupported(), self.positions, self.target_ids(_PROBE_TEXT))

    def new_token_limit(self, config: Any, prompt_length: int) -> int:
        if config.max_new_tokens is not None:
            return int(config.max_new_tokens)
        return int(config.max_length or _STOCK_MAX_LENGTH + prompt_length) - prompt_length

    def search(self, features: Tensors, prompt: list[int]) -> Search:
        ids = self.full_prompt(features, prompt)
        limit = self.new_token_limit(self.generation_config, len(ids))
        return Search(self.rules, ids, limit, features.get("input_ids"), self.timestamp_config())

    def timestamp_config(self) -> Any:
        """The generation config, if its rules for timestamps apply."""
        return None

    def full_prompt(self, features: Tensors, prompt: list[int]) -> list[int]:
        """The prompt as the logit rules see it."""
        return prompt

    def decoding_rules(self) -> DecodingRules:
        prompt = self.prompt()
        vocabulary = max(self.config.get_text_config(decoder=True).vocab_size, len(self.tokenizer))
        # A key that neither transformers nor the reference knows is some other program's.
        known = {*vars(GenerationConfig()), *vars(self._reference_config), *self.own_settings}
        known -= {*self.prompt_settings, *self.idle_settings}

        def effect(config: Any) -> dict[str, Any]:
            others = {name: value for name, value in other_settings(config).items() if name in known}
            # A batch's shorter results are filled with it, which shows only if it is a word.
            if config.pad_token_id in range(len(self.tokenizer)) and self.text([config.pad_token_id]):
                others["pad_token_id"] = config.pad_token_id
            limit = self.new_token_limit(config, len(prompt)) if _sets_a_length(config) else None
            return Rules.of(config).effect(vocabulary, len(prompt)) | others | {"length limit": limit}

        return DecodingRules(
            rules=effect(self.generation_config) | {"length limit": self.search({}, prompt).limit},
            file_rules=effect(self.file_config),
            idle={name: getattr(self.generation_config, name, None) for name in self.idle_settings},
            prompts={"the prompt": prompt},
        )

    def notes(self) -> list[str]:
        notes = []
        if self.file_config.do_sample or self.settings.generate.get("do_sample"):
            notes.append("Sampling is on in the settings and was turned off for the comparison.")
        if self.overrides.get("max_new_tokens") and "max_new_tokens" not in self.settings.generate:
            notes.append(f"The model sets no length limit, so {self.overrides['max_new_tokens']} new tokens is used.")
        return notes

    def generate_arguments(self) -> dict[str, Any]:
        return {}

    def model_inputs(self, features: Tensors, model: Model) -> dict[str, torch.Tensor]:
        return to_torch(features, model)

    @abstractmethod
    def prompt_and_path(self, features: Tensors, sequence: list[int], steps: int) -> tuple[list[int], list[int]]:
        """The prompt and the generated ids of a sequence that took at most `steps` steps."""

    def canonical(self, encoded: Array, features: Tensors) -> Array:
        """The encoder's output as the decoder is given it, without any copies that were made for beams."""
        return encoded[:1]

    def generate(self, model: Model, features: Tensors) -> Call:
        model.generation_config = copy.deepcopy(self.generation_config)
        arguments = {
            name: value.to(model.device) if torch.is_tensor(value) else value
            for name, value in self.generate_arguments().items()
        }
        inputs = self.model_inputs(features, model) | arguments
        return self.watched(model, features, partial(model.generate, **inputs))[0]

    def watched(
        self, model: Model, features: Tensors, generate: Callable[..., Any], processors: Sequence[Any] = ()
    ) -> tuple[Call, Any]:
        """Asks one call of stock `generate()` for all that it can tell. Also gives what it returned."""
        greedy, watch = self.rules.num_beams == 1, BeamWatch(self.rules)
        processors = LogitsProcessorList([*processors] if greedy else [*processors, watch])
        with captured_outputs(self.encoder_modules(model)) as encoded:
            result = generate(
                logits_processor=processors, return_dict_in_generate=True, output_logits=greedy, output_scores=True
            )
        steps = len(result.logits) if greedy else int((result.beam_indices[0] >= 0).sum())
        prompt, path = self.prompt_and_path(features, result.sequences[0].tolist(), steps)
        hidden = self.canonical(encoded[-1], features) if encoded else None
        if greedy:
            logits, scores = (to_array(torch.stack(list(rows), dim=1)) for rows in (result.logits, result.scores))
            rivals = near_paths(path, scores[0])
        else:
            logits, rivals = self.force(model, features, prompt, path, hidden).logits, watch.rivals(path)
        return Call(features, encoded_as(hidden), logits, prompt, path, rivals=rivals), result


def _updated(config: Any, settings: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    vars(config).update(settings)
    return config


def _generation_config(folder: Path) -> Any:
    """As from_pretrained() gives it to a model."""
    with reading(folder, "generation_config.json"):
        if (folder / "generation_config.json").exists():
            return GenerationConfig.from_pretrained(folder)
        return GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True)
