"""What every architecture provides. A family holds a model's configs, never its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers

from harness.arrays import Array, Source, Tensors
from harness.cases.case import Case, CaseKind
from harness.decoding.rules import Search
from harness.errors import CannotCheckError, describe
from harness.families.kinds.own_files import OwnFiles
from harness.graphs.layouts.driver import Anatomy
from harness.graphs.torch_graph import TorchGraph
from harness.model_files import ModelFiles, trained_files
from harness.specs import GraphRole, Settings
from harness.trace import Conduct, Stop

Model = Any
"""A transformers model. Their classes share no interface that a type checker could hold us to."""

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
    except Exception as error:
        raise CannotCheckError(
            f"{folder}: its {what} cannot be loaded. Look for a file that is missing or damaged.\n{describe(error)}"
        ) from None


@dataclass
class Output:
    """One pass of a torch model."""

    logits: Array
    """[batch, steps, vocabulary], before any rule."""
    encoded: Array | None = None
    prompt: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)
    """The id chosen at each step."""
    scores: Array | None = None
    """[steps, vocabulary], after the rules, where each step's best was chosen."""
    rivals: list[list[int]] = field(default_factory=list)
    """Of beam search: the other results that scored almost as well."""


class Family(ABC):
    takes: ClassVar[CaseKind] = "audio"
    auto_class: ClassVar[str]
    is_single_pass: ClassVar[bool] = False
    has_stock_encoder: ClassVar[bool] = True
    """Whether our encoder graph is the model's own module, so that `native`'s output can stand for it."""
    settings_of_the_adapter: ClassVar[tuple[str, ...]] = ()
    """The keys of the config that `after_merge` changes."""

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
        if auto_class == "AutoTokenizer" and not (folder / "config.json").exists():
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
        batch = self.extractor(list(sources), sampling_rate=self.sample_rate, padding=True, return_tensors="np")
        return {name: np.asarray(batch[name]) for name in sorted(batch, key=lambda name: "mask" in name)}

    def encode(self, texts: Sequence[str]) -> Any:
        """A text model's tokenizer, told the languages."""
        raise NotImplementedError

    def target_ids(self, text: str) -> list[int]:
        """As the decoder would give them."""
        # A multilingual tokenizer takes `text_target` only with a target language, and has one vocabulary anyway.
        side = "text" if hasattr(self.tokenizer, "src_lang") else "text_target"
        return list(self.tokenizer(**{side: text}, add_special_tokens=False)["input_ids"])

    def with_own_prompt(self, features: Tensors) -> Tensors:
        """Another family's features, with this one's prompt if they hold one."""
        return features

    def audio_tokens(self, features: Tensors) -> int | None:
        return None

    def vocabularies(self) -> dict[str, dict[int, str]]:
        """The tokenizer's tables. The one that ids are decoded with comes first."""
        return {"the tokenizer": {number: token for token, number in self.tokenizer.get_vocab().items()}}

    def check_tokenizer(self) -> None:
        known, size = len(self.tokenizer), self.config.get_text_config(decoder=True).vocab_size or 0
        if known - len(self.tokenizer.added_tokens_decoder) < _FEWEST_WORDS and known < size - _FEWEST_WORDS:
            raise CannotCheckError(
                f"{self.files.tokenizer or self.folder}: its tokenizer knows {known} of the model's {size} tokens, "
                "so every text would be empty. Copy its vocabulary (tokenizer.json, say) into the folder."
            )

    def check_settings(self) -> None:  # noqa: B027
        """Raises if the suite's `generate` is not valid."""

    def check_language(self) -> None:  # noqa: B027
        """Raises LanguageError if the model takes a language and cannot be told this one."""

    def check_adapter(self, model: Model) -> None:  # noqa: B027
        """Raises if the model cannot run with the adapter that is attached to it."""

    def prompt(self, detect: Detect | None = None) -> list[int]:
        return []

    @property
    def detects_language(self) -> bool:
        """Whether the prompt depends on the audio."""
        return False

    def language_choices(self) -> list[int]:
        """The ids among which the model detects the language."""
        return []

    def detection_prompt(self) -> list[int] | None:
        """The ids after which the model names the language, if it can."""
        return None

    def conduct(self) -> Conduct:
        return Conduct()

    def notes(self) -> list[str]:
        return []

    def expects_adapter(self) -> bool:
        return False

    def after_load(self, model: Model, folder: Path) -> None:  # noqa: B027
        """Loads the weights that depend on the language."""

    def token_rows(self, model: Model) -> int:
        return len(model.get_output_embeddings().weight)

    def base_tokens(self) -> int:
        """The size of the base model's own tokenizer, if it has one."""
        folder = ModelFiles.found_in([self.folder]).tokenizer
        return len(self.load("AutoTokenizer", folder)) if folder else 0

    def resize(self, model: Model, rows: int) -> None:
        model.resize_token_embeddings(rows, mean_resizing=False)
        if hasattr(text := self.config.get_text_config(), "pad_token_id"):
            model.config.get_text_config().pad_token_id = text.pad_token_id

    def before_save(self, model: Model) -> None:  # noqa: B027
        """Gives the model the configs that it was trained with."""

    def after_merge(self, model: Model) -> None:  # noqa: B027
        """Corrects what the config says about an adapter that is now part of the weights."""

    def tokens(self, path: list[int]) -> list[int]:
        return path

    def stop(self, path: list[int]) -> Stop:
        return "end"

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def forced_path(self, features: Tensors, prompt: list[int], steps: int | None) -> list[int]:
        """Tokens for a probe to be forced along."""
        return []

    @abstractmethod
    def generate(self, model: Model, features: Tensors) -> Output:
        """Stock inference on a batch of one."""

    @abstractmethod
    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Output:
        """The logits of every step of `path` from one uncached pass; `encoded` stands in for the encoder."""

    def best_path(self, features: Tensors, prompt: list[int], path: list[int], logits: Array) -> list[int] | None:
        """What decoding would choose, if these logits along `path` are enough to tell."""
        return None

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        """The modules whose work `encoded` stands for, the one that gives it last."""
        return []

    def encoder_outputs(self, model: Model, encoded: Array) -> Tensors:
        """What else an encoder graph may hand to the decoder, computed from the encoder's output."""
        return {}

    def embedding(self, model: Model) -> torch.nn.Module | None:
        """The table that the embed graph looks tokens up in."""
        return None

    @property
    def beams(self) -> int:
        return 1

    def anatomy(self) -> Anatomy:
        """What our loop needs to drive the decoder. A single pass has none."""
        raise NotImplementedError

    def search(self, features: Tensors, prompt: list[int]) -> Search:
        raise NotImplementedError

    @abstractmethod
    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]: ...


def to_torch(tensors: Tensors, model: Model) -> dict[str, torch.Tensor]:
    return {name: to_tensor(array, model) for name, array in tensors.items()}


def to_tensor(array: Array, model: Model) -> torch.Tensor:
    return torch.tensor(array, device=model.device, dtype=model.dtype if array.dtype.kind == "f" else None)


def to_array(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()


@contextmanager
def captured_outputs(modules: Sequence[torch.nn.Module]) -> Iterator[list[Array]]:
    """Collects the main output of each call of the last of the modules."""
    seen: list[Array] = []

    def keep(_module: object, _inputs: object, output: Any) -> None:
        seen.append(to_array(output if isinstance(output, torch.Tensor) else output[0]))

    hooks = [module.register_forward_hook(keep) for module in modules[-1:]]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()
