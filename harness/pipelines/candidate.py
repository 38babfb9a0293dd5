"""What checkpoints and graphs have in common: their own files, and a run that says where it crashed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

from harness.arrays import Tensors, relative_error
from harness.cases.item import Item
from harness.errors import CannotCheckError
from harness.families import open_family
from harness.pipelines.own_files import read_own_files
from harness.pipelines.protocols import Pass, describe
from harness.pipelines.vocabulary import vocabulary_difference
from harness.results import Stage
from harness.specs import CandidateSpec, ReferenceSpec
from harness.trace import CandidateProfile, Crash, Location, ReferenceProfile, Trace, Window


class NotApplicableError(Exception):
    pass


class ModelCandidate(ABC):
    def __init__(self, spec: CandidateSpec, reference: ReferenceSpec, profile: ReferenceProfile) -> None:
        self.spec = spec
        self.reference_profile = profile
        self.reference_family = open_family(reference.model, reference.settings)
        self.family = self.reference_family.with_files(read_own_files(spec)) if spec.folder else self.reference_family
        self.is_reduced = spec.limits.precision != "fp32"
        self.stage: Stage = "features"
        self.step: int | None = None

    @abstractmethod
    def window(self, window: Window, features: Tensors, reference: Pass, item: Item, free: bool) -> Window:
        """Fills in the numbers along the reference's path and, if `free`, the candidate's own transcript."""

    def profile(self, tensors: Tensors) -> CandidateProfile:
        profile = CandidateProfile()
        if not self.spec.folder:
            return profile
        own, family = self.family.own, self.family
        self.stage = "rules"
        profile.conduct = family.conduct()
        self.stage = "text"
        if difference := vocabulary_difference(family, self.reference_family):
            profile.differences["text"] = difference
        borrowed = {
            "preprocessor": family.takes == "audio" and not own.extractor,
            "generation config": not (family.is_single_pass or own.generation or own.prompt_ids),
            "tokenizer": not own.tokenizer,
        }
        profile.not_checked = [f"{name}, borrowed from the reference" for name, lacks in borrowed.items() if lacks]
        return profile

    @cached_property
    def _has_other_features(self) -> bool:
        own = self.family.own
        if self.family.takes == "text":
            return bool(own.tokenizer or own.turns)
        return bool(own.extractor) and (
            self.family.extractor.to_json_string() != self.reference_family.extractor.to_json_string()
        )

    def _features(self, item: Item, passes: list[Pass]) -> Iterator[Tensors]:
        if not self._has_other_features:
            return (one.features for one in passes)
        profile = self.reference_profile
        return map(self.family.features, item.passes(profile.sample_rate, profile.window))

    def run(self, item: Item, passes: list[Pass]) -> Trace:
        return self._trace(item, passes, lambda: self._features(item, passes), free=not item.probe)

    def locate(self, item: Item, passes: list[Pass]) -> Location:
        return Location(given_features=self.replay(item, passes))

    def replay(self, item: Item, passes: list[Pass]) -> Trace:
        """Forced, on the reference's features."""
        return self._trace(item, passes, lambda: (one.features for one in passes), free=False)

    def _trace(self, item: Item, passes: list[Pass], inputs: Callable[[], Iterator[Tensors]], free: bool) -> Trace:
        trace = Trace()
        try:
            self.stage = "features"
            all_features = list(inputs())
            for features, reference in zip(all_features, passes, strict=True):
                self.step = None
                trace.windows.append(Window(prompt=reference.prompt))
                name, main = next(iter(reference.features.items()))
                trace.windows[-1].stage_errors["features"] = relative_error(features[name], main)
                trace.windows[-1] = self.window(trace.windows[-1], features, reference, item, free)
        except NotApplicableError as reason:
            return Trace(not_applicable=str(reason))
        except CannotCheckError:
            raise
        except Exception as error:
            trace.crash = self.crash(error)
        return trace

    def crash(self, error: Exception) -> Crash:
        return Crash(message=describe(error), stage=self.stage, step=self.step)
