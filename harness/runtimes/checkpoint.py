"""A saved checkpoint, run as `from_pretrained()` runs it: in its own dtype, with its own configs."""

from functools import cached_property

from harness.arrays import Array, Tensors
from harness.crashes import enter_stage
from harness.decoding.long_form import Listener
from harness.families.kinds.family import Family, Model
from harness.families.kinds.long_form import LongFormFamily
from harness.model_files import ADAPTER_CONFIG
from harness.recording import HIDDEN, Call
from harness.runtimes.offers import Host, Session
from harness.specs import CheckpointSpec
from harness.trace import Transcript
from harness.weights.loading import Loaded, encoder_digest, load_merged, load_model


class Checkpoint:
    def __init__(self, spec: CheckpointSpec, host: Host) -> None:
        assert spec.checkpoint
        self._folder, self._host = spec.checkpoint, host

    @cached_property
    def _loaded(self) -> Loaded:
        enter_stage("weights")
        return load_model(self._host.family, self._folder, dtype="auto")

    def as_loaded(self) -> Loaded:
        return self._loaded

    def as_plain_layers(self) -> Loaded:
        holds_adapter = (self._folder / ADAPTER_CONFIG).exists()
        return load_merged(self._host.family, self._folder) if holds_adapter else self._loaded

    def encoder_digest(self) -> str | None:
        return encoder_digest(self._host.family, self._loaded.model)

    def start(self, family: Family, features: Tensors, encoded: Tensors | None) -> list[Session]:
        return [_Session(family, self._loaded.model, features, encoded or {})]

    def generate_long(
        self, family: LongFormFamily, features: Array, audible_frames: int, listener: Listener
    ) -> Transcript:
        model = self._loaded.model
        enter_stage("rules")
        return family.generate_long(model, features, audible_frames, listener)


class _Session(Session):
    def __init__(self, family: Family, model: Model, features: Tensors, encoded: Tensors) -> None:
        self._family, self._model, self._features = family, model, features
        self.encoded = encoded

    def logits(self, prompt: list[int], path: list[int]) -> Array:
        enter_stage(self._family.decoding.steps.first)
        call = self._family.force(self._model, self._features, prompt, path, self.encoded.get(HIDDEN))
        self.encoded = call.encoded
        return call.logits

    def generate(self) -> Call:
        # The same weights have just run, so a crash now comes from the generation settings.
        enter_stage("rules")
        return self._family.generate(self._model, self._family.with_own_prompt(self._features))


RUNTIME = Checkpoint
