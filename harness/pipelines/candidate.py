"""What checkpoints and graphs have in common: their own files, and a run that says where it crashed."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from harness import whereabouts
from harness.arrays import Tensors, relative_error
from harness.cases.case import Case
from harness.cases.item import Item
from harness.errors import CannotCheckError, LanguageError, require_resources
from harness.families import open_family
from harness.pipelines.config_changes import config_changes
from harness.pipelines.own_files import read_own_files
from harness.pipelines.passes import Pass
from harness.pipelines.vocabulary import splitting_difference, vocabulary_difference
from harness.specs import CandidateSpec, ReferenceSpec
from harness.trace import CandidateProfile, Conduct, Crash, Location, ReferenceProfile, Trace, Window
from harness.wording import names


class NotApplicableError(Exception):
    pass


def _features_error(actual: Tensors, expected: Tensors) -> float:
    if actual is expected:
        return 0.0
    # A mask that is left out hides nothing.
    return max(relative_error(actual.get(name, np.ones_like(x)), x) for name, x in expected.items())


class ModelCandidate(ABC):
    def __init__(self, spec: CandidateSpec, reference: ReferenceSpec, profile: ReferenceProfile) -> None:
        self.spec = spec
        self.reference_profile = profile
        self.reference_family = open_family(reference.model, reference.settings, reference.adapter)
        self.family = self.reference_family.with_files(read_own_files(spec)) if spec.folder else self.reference_family
        self.is_reduced = spec.limits.is_reduced
        self._given_encoder = False

    @abstractmethod
    def run_pass(self, window: Window, features: Tensors, reference: Pass, item: Item, free: bool) -> Window:
        """Fills in the numbers along the reference's path and, if `free`, the candidate's own transcript."""

    def profile(self, seed: Case, tensors: Tensors) -> CandidateProfile:
        profile = CandidateProfile()
        if not self.spec.folder:
            return profile
        family, reference = self.family.for_configs(seed), self.reference_family.for_configs(seed)
        own = family.own.files
        whereabouts.enter("rules")
        try:
            profile.conduct = family.conduct()
            profile.hints["prompt"] = self._prompt_words(profile.conduct)
        except LanguageError as error:
            profile.differences["prompt"] = f"it cannot be given native's prompt\n{error}"
        if own.generation and not (family.is_single_pass or (own.generation / "generation_config.json").exists()):
            lost = "The folder has no generation_config.json, so transformers takes the settings from its config.json."
            profile.hints |= {"prompt": [lost], "rules": [lost]}
        whereabouts.enter("text")
        if difference := vocabulary_difference(family, reference):
            profile.differences["text"] = difference
        if family.takes == "audio":
            profile.hints["features"] = config_changes("preprocessor config", family.extractor, reference.extractor)
        elif own.tokenizer and not difference and (split := splitting_difference(family, reference)):
            profile.differences["features"] = split
        borrowed = {
            "preprocessor config": family.takes == "audio" and not own.extractor,
            "generation config": not (family.is_single_pass or own.generation or family.own.stated.prompt_ids),
            "tokenizer": not own.tokenizer,
        }
        if lacking := [name for name, lacks in borrowed.items() if lacks]:
            profile.not_checked.append(f"Its folder has no {' or '.join(lacking)}: the reference's was borrowed.")
        return profile

    def _prompt_words(self, conduct: Conduct) -> list[str]:
        """What the ids mean that only one side's prompt has."""
        for label, ids in self.reference_profile.conduct.prompts.items():
            ours, theirs = Counter(conduct.prompts.get(label, [])), Counter(ids)
            if odd := (theirs - ours) + (ours - theirs):
                words = [f"{token} is {self.reference_family.tokenizer.decode([token])!r}" for token in odd]
                return [f"Id {names(words, 6)}."]
        return []

    @cached_property
    def _has_other_features(self) -> bool:
        own = self.family.own
        if self.family.takes == "text":
            return bool(own.files.tokenizer or own.turns)
        return bool(own.files.extractor) and (
            self.family.extractor.to_json_string() != self.reference_family.extractor.to_json_string()
        )

    def _features(self, item: Item, passes: list[Pass]) -> Iterator[Tensors]:
        if not self._has_other_features:
            return (one.features for one in passes)
        profile = self.reference_profile
        return map(self.family.for_case(item.case).features, item.passes(profile.sample_rate, profile.window))

    def run(self, item: Item, passes: list[Pass]) -> Trace:
        return self._trace(item, passes, lambda: self._features(item, passes), free=not item.probe)

    @property
    def has_separate_encoder(self) -> bool:
        return True

    def locate(self, item: Item, passes: list[Pass]) -> Location:
        location = Location(given_features=self._replay(item, passes))
        if passes[0].encoded and self.has_separate_encoder:
            self._given_encoder = True
            try:
                location.given_encoder = self._replay(item, passes)
            finally:
                self._given_encoder = False
        return location

    def _replay(self, item: Item, passes: list[Pass]) -> Trace:
        """Forced, on the reference's features."""
        return self._trace(item, passes, lambda: (one.features for one in passes), free=False)

    def _trace(self, item: Item, passes: list[Pass], inputs: Callable[[], Iterator[Tensors]], free: bool) -> Trace:
        trace = Trace()
        whereabouts.enter("features")
        try:
            all_features = list(inputs())
        except Exception as error:
            # Even a refusal is the candidate's fault, since native took the same input.
            return Trace(crash=self.crash(error))
        try:
            for features, reference in zip(all_features, passes, strict=True):
                whereabouts.enter("features")
                apart = _features_error(features, reference.features)
                trace.windows.append(Window(prompt=reference.prompt, stage_errors={"features": apart}))
                trace.windows[-1] = self.run_pass(trace.windows[-1], features, reference, item, free)
        except NotApplicableError as reason:
            return Trace(not_applicable=str(reason))
        except LanguageError as error:
            # The reference was told this language, so the fault is in the candidate's configs.
            trace.crash = Crash(message=str(error), stage="prompt")
        except CannotCheckError:
            raise
        except Exception as error:
            trace.crash = self.crash(error)
        return trace

    def crash(self, error: Exception) -> Crash:
        require_resources(error)
        return Crash.of(error)
