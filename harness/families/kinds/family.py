"""What an architecture provides besides its front end. A family holds a model's configs, never its weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from harness.arrays import Array, Tensors
from harness.decoding.strategies import Decoding
from harness.families.kinds.front_end import FrontEnd
from harness.graphs.protocol import ModelShape
from harness.graphs.torch_graph import TorchGraph
from harness.recording import Call
from harness.specs import GraphRole
from harness.trace import DecodingRules, Probe, Window

Model = Any
"""A transformers model. Their classes share no interface that a type checker could hold us to."""


class Family(FrontEnd, ABC):
    """A front end, and how the torch model is loaded and called."""

    auto_class: ClassVar[str]
    settings_of_the_adapter: ClassVar[tuple[str, ...]] = ()
    """The keys of the config that `after_merge` changes."""

    def check_adapter(self, model: Model) -> None:
        """Raises if the model cannot run with the adapter that is attached to it."""

    @property
    @abstractmethod
    def decoding(self) -> Decoding: ...

    @abstractmethod
    def generate(self, model: Model, features: Tensors) -> Call:
        """Stock inference on a batch of one."""

    @abstractmethod
    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Call:
        """The logits of every step of `path` from one uncached pass; `encoded` stands in for the encoder."""

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        """The modules whose work `encoded` stands for, the one that gives it last. None are known without a split."""
        return []

    def for_call(self, call: Call) -> Self:
        """With the settings under which that call was made."""
        return self

    def transcribe(self, window: Window, path: list[int]) -> None:
        window.tokens, window.stop = self.decoding.tokens(path), self.decoding.stop(path)
        window.text = self.text(window.tokens)
        if self.decoding.steps.has_decoder:
            window.pieces = [self.tokenizer.decode([self.decoding.token(step)]) for step in path]

    def decoding_rules(self) -> DecodingRules:
        return DecodingRules()

    @property
    def gives_timestamps(self) -> bool:
        """Whether the suite asks for them."""
        return False

    def probes(self, usual: list[Probe]) -> list[Probe]:
        return usual

    def notes(self) -> list[str]:
        return []

    def expects_adapter(self) -> bool:
        return False

    def after_load(self, model: Model, folder: Path) -> None:
        """Loads the weights that depend on the language."""

    def token_rows(self, model: Model) -> int:
        return len(model.get_output_embeddings().weight)

    def resize(self, model: Model, rows: int) -> None:
        model.resize_token_embeddings(rows, mean_resizing=False)
        if hasattr(text := self.config.get_text_config(), "pad_token_id"):
            model.config.get_text_config().pad_token_id = text.pad_token_id

    def before_save(self, model: Model) -> None:
        """Gives the model the configs that it was trained with."""

    def after_merge(self, model: Model) -> None:
        """Corrects what the config says about an adapter that is now part of the weights."""


class Split(Family):
    """A family whose model we can split into graphs, to run them in torch and to export them."""

    has_stock_encoder: ClassVar[bool] = False
    """Whether our encoder graph is the model's own module, so that `native`'s output can stand for it."""

    @abstractmethod
    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]: ...

    def model_shape(self) -> ModelShape | None:
        """What a driver needs to run the decoder. None if there is no decoder."""
        return None

    def encoder_outputs(self, model: Model, encoded: Array) -> Tensors:
        """What else an encoder graph may hand to the decoder, computed from the encoder's output."""
        return {}

    def embedding(self, model: Model) -> torch.nn.Module | None:
        """The table that the embed graph looks tokens up in."""
        return None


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
