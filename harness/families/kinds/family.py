"""What every architecture provides. A family holds a model's configs, never its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers

from harness.arrays import Array, Source, Tensors
from harness.cases.case import CaseKind
from harness.decoding.rules import Search
from harness.errors import CannotCheckError, describe
from harness.families.kinds.own_files import OwnFiles
from harness.graphs.layouts.driver import Anatomy
from harness.graphs.torch_graph import TorchGraph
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


class Family(ABC):
    takes: ClassVar[CaseKind] = "audio"
    auto_class: ClassVar[str]
    is_single_pass: ClassVar[bool] = False
    has_stock_encoder: ClassVar[bool] = True
    """Whether our encoder graph is the model's own module, so that `native`'s output can stand for it."""
    settings_of_the_adapter: ClassVar[tuple[str, ...]] = ()
    """The keys of the config that `after_merge` changes."""

    def __init__(self, folder: Path, settings: Settings, own: OwnFiles | None = None) -> None:
        self.folder = folder
        self.settings = settings
        self.own = own or OwnFiles()

    def with_files(self, own: OwnFiles) -> "Family":
        return type(self)(self.folder, self.settings, own)

    def load(self, auto_class: str, folder: Path | None = None) -> Any:
        loader, folder = getattr(transformers, auto_class), folder or self.folder
        with reading(folder, _FILES_OF[auto_class]):
            return loader.from_pretrained(folder, trust_remote_code=self.settings.trust_remote_code)

    @cached_property
    def config(self) -> Any:
        return self.load("AutoConfig")

    @cached_property
    def tokenizer(self) -> Any:
        return self.load("AutoTokenizer", self.own.tokenizer)

    @cached_property
    def extractor(self) -> Any:
        return self.load("AutoFeatureExtractor", self.own.extractor)

    @property
    def sample_rate(self) -> int:
        """The reference's: a candidate that expects another rate must fail, not get other samples."""
        return self._reference_rate if self.takes == "audio" else 0

    @cached_property
    def _reference_rate(self) -> int:
        extractor = self.load("AutoFeatureExtractor") if self.own.extractor else self.extractor
        return int(extractor.sampling_rate)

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

    def with_own_prompt(self, features: Tensors) -> Tensors:
        """Another family's features, with this one's prompt if they hold one."""
        return features

    def audio_tokens(self, features: Tensors) -> int | None:
        return None

    def check_tokenizer(self) -> None:
        known, size = len(self.tokenizer), self.config.get_text_config(decoder=True).vocab_size
        if known - len(self.tokenizer.added_tokens_decoder) < _FEWEST_WORDS and known < size - _FEWEST_WORDS:
            raise CannotCheckError(
                f"{self.folder}: its tokenizer knows {known} of the model's {size} tokens, so every text would be "
                "empty. Copy its vocabulary (tokenizer.json, say) into the folder."
            )

    def check_settings(self) -> None:  # noqa: B027
        """Raises if the suite's `generate` is not valid."""

    def check_language(self, language: str) -> None:  # noqa: B027
        """Raises if the model takes a language and does not know this one."""

    def prompt(self, language: str | None, detect: Detect | None = None) -> list[int]:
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
    def generate(self, model: Model, features: Tensors, language: str | None) -> Output:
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
    return {name: torch.tensor(array, device=model.device) for name, array in tensors.items()}


def to_array(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().numpy()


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
