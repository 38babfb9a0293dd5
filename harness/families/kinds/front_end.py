"""A model's front end: its files and languages, and how they turn a case into features, a prompt and text."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import transformers

from harness.arrays import Array, Source, Tensors
from harness.clips.case import Case, CaseKind
from harness.errors import CannotCheckError, describe
from harness.files import read_json
from harness.model_files import ModelFiles, OwnFiles, trained_files
from harness.specs import Settings

Detect = Callable[[list[int]], Array]
"""The logits that follow some ids."""
_FILES_OF = {
    "AutoConfig": "config.json",
    "AutoTokenizer": "tokenizer files",
    "AutoFeatureExtractor": "preprocessor config",
    "AutoProcessor": "processor config",
}
# Without its vocabulary file, a tokenizer loads all the same, with little but its special tokens.
_FEWEST_WORDS = 10


@contextmanager
def reading(folder: Path, what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise CannotCheckError(f"{folder}: its {what} cannot be loaded without a library.\n{describe(error)}") from None
    except Exception as error:
        raise CannotCheckError(
            f"{folder}: its {what} cannot be loaded. Look for a file that is missing or damaged.\n{describe(error)}"
        ) from None


def _has_model_config(folder: Path) -> bool:
    """Other runtimes keep settings of their own under the same name."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    return config.get("model_type") in transformers.CONFIG_MAPPING or "auto_map" in config


class FrontEnd:
    takes: ClassVar[CaseKind] = "audio"
    reads_chat_template: ClassVar[bool] = False
    extractor_attribute: ClassVar[str] = "feature_extractor"

    def __init__(self, folder: Path, settings: Settings, adapter: Path | None = None) -> None:
        self.folder, self.settings, self.adapter = folder, settings, adapter
        self.own = OwnFiles()
        self.trained = trained_files(folder, adapter)
        self._loaded: dict[tuple[str, Path], Any] = {}
        self._by_languages: dict[tuple[str | None, str | None], Self] = {}

    def _copy(self, settings: Settings, own: OwnFiles) -> Self:
        """Shares the files that are loaded, and nothing that was worked out from them."""
        family = object.__new__(type(self))
        family.folder, family.settings, family.adapter = self.folder, settings, self.adapter
        family.own, family.trained, family._loaded, family._by_languages = own, self.trained, self._loaded, {}
        return family

    def with_files(self, own: OwnFiles) -> Self:
        return self._copy(self.settings, own)

    def with_settings(self, settings: Settings) -> Self:
        return self._copy(settings, self.own)

    def for_case(self, case: Case) -> Self:
        """The same model, told that case's languages."""
        languages = case.language or self.settings.language, case.source_language or self.settings.source_language
        if languages not in self._by_languages:
            settings = replace(self.settings, language=languages[0], source_language=languages[1])
            self._by_languages[languages] = self.with_settings(settings)
        return self._by_languages[languages]

    def for_configs(self, seed: Case) -> Self:
        """Under which two models' configs are compared. A tokenizer's own languages do not count if cases give some."""
        return self.for_case(seed) if self.takes == "text" else self

    @property
    def files(self) -> ModelFiles:
        return self.own.files.over(self.trained)

    def load(self, auto_class: str, folder: Path | None) -> Any:
        key = auto_class, folder or self.folder
        if key not in self._loaded:
            with reading(key[1], _FILES_OF[auto_class]):
                loader = getattr(transformers, auto_class)
                self._loaded[key] = loader.from_pretrained(key[1], **self._load_options(auto_class, key[1]))
        return self._loaded[key]

    def _load_options(self, auto_class: str, folder: Path) -> dict[str, Any]:
        options: dict[str, Any] = {"trust_remote_code": self.settings.trust_remote_code}
        if auto_class == "AutoTokenizer" and not _has_model_config(folder):
            # An older tokenizer_config.json does not name its class.
            options["config"] = self.config
        return options

    @property
    def config(self) -> Any:
        """The reference's. A checkpoint's own is loaded with its weights."""
        return self.load("AutoConfig", self.trained.config)

    @property
    def tokenizer(self) -> Any:
        return self.load("AutoTokenizer", self.files.tokenizer)

    @property
    def extractor(self) -> Any:
        return self.load("AutoFeatureExtractor", self.files.extractor)

    @cached_property
    def processor(self) -> Any:
        """With this family's own tokenizer, extractor and chat template."""
        trained = self.trained
        is_whole = trained.extractor and trained.extractor == trained.tokenizer
        processor = copy.copy(self.load("AutoProcessor", trained.extractor if is_whole else self.folder))
        processor.tokenizer = self.tokenizer
        setattr(processor, self.extractor_attribute, self.extractor)
        if template := self.files.chat_template():
            processor.chat_template = template
        return processor

    def for_prompt(self) -> tuple[Self, list[Array]]:
        """This family with the reference's extractor, and a clip: some processors give a prompt only with one."""
        family = self.with_files(replace(self.own, files=replace(self.own.files, extractor=None)))
        return family, [np.zeros(self.sample_rate, np.float32)]

    def turn(self, name: str) -> str | None:
        """The `system` or `prompt` that a folder was exported with, or else the suite's."""
        return self.own.turns.get(name, getattr(self.settings, name))

    @property
    def sample_rate(self) -> int:
        """The reference's: a candidate that expects another rate must fail, not get other samples."""
        if self.takes != "audio":
            return 0
        return int((self.with_files(OwnFiles()) if self.own.files.extractor else self).extractor.sampling_rate)

    @property
    def window(self) -> int | None:
        """The most samples that one pass hears."""
        return None

    def boundaries(self) -> dict[str, list[int]]:
        """Lengths at which the model's padding or blocking changes, by what they are the edge of."""
        return {}

    def features(self, sources: Sequence[Source]) -> Tensors:
        """The model's input for a padded batch. The first entry is the main one."""
        batch = self.extractor(list(sources), sampling_rate=self.sample_rate, padding=True, return_tensors="pt")
        return {name: batch[name].numpy() for name in sorted(batch, key=lambda name: "mask" in name)}

    def encode(self, texts: Sequence[str]) -> Any:
        """A text model's tokenizer, told the languages."""
        raise NotImplementedError

    def with_own_prompt(self, features: Tensors) -> Tensors:
        """Another family's features, with this one's prompt if they hold one."""
        return features

    def audio_tokens(self, features: Tensors) -> int | None:
        return None

    def prompt(self, detect: Detect | None = None) -> list[int]:
        return []

    @property
    def detects_language(self) -> bool:
        """Whether the prompt depends on the audio."""
        return False

    def language_choices(self) -> list[int]:
        """The ids among which the model detects the language."""
        return []

    def language_place(self, prompt: list[int]) -> int:
        """Where a detected language stands in a prompt, counted from its end."""
        return -1 - next(i for i, token in enumerate(reversed(prompt)) if token in self.language_choices())

    def detection_prompt(self) -> list[int] | None:
        """The ids after which the model names the language, if it can."""
        return None

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def target_ids(self, text: str) -> list[int]:
        """As the decoder would give them."""
        # A multilingual tokenizer takes `text_target` only with a target language, and has one vocabulary anyway.
        side = "text" if hasattr(self.tokenizer, "src_lang") else "text_target"
        return list(self.tokenizer(**{side: text}, add_special_tokens=False)["input_ids"])

    def vocabularies(self) -> dict[str, dict[int, str]]:
        """The tokenizer's tables. The one that ids are decoded with comes first."""
        return {"the tokenizer": {number: token for token, number in self.tokenizer.get_vocab().items()}}

    def added_ids(self) -> set[int]:
        """Of the tokens that are not part of the learned vocabulary."""
        return set(self.tokenizer.added_tokens_decoder)

    def base_tokens(self) -> int:
        """The size of the base model's own tokenizer, if it has one."""
        folder = ModelFiles.found_in([self.folder]).tokenizer
        return len(self.load("AutoTokenizer", folder)) if folder else 0

    def check_tokenizer(self) -> None:
        known, size = len(self.tokenizer), self.config.get_text_config(decoder=True).vocab_size or 0
        if known - len(self.added_ids()) < _FEWEST_WORDS and known < size - _FEWEST_WORDS:
            raise CannotCheckError(
                f"{self.files.tokenizer or self.folder}: its tokenizer knows {known} of the model's {size} tokens, "
                "so every text would be empty. Copy its vocabulary (tokenizer.json, say) into the folder."
            )

    def check_settings(self) -> None:
        """Raises if the suite's `generate` is not valid."""

    def check_language(self) -> None:
        """Raises LanguageError if the model takes a language and cannot be told this one."""
