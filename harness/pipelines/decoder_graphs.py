"""Our decode loop over a candidate's graphs."""

from functools import cached_property

import numpy as np

from harness import whereabouts
from harness.arrays import Array, Tensors, relative_error
from harness.cases.case import Case
from harness.cases.item import Item
from harness.criteria import budget
from harness.errors import CannotCheckError, explain
from harness.graphs.layouts.choice import drivers_for
from harness.graphs.layouts.driver import Driver
from harness.graphs.protocol import HIDDEN
from harness.pipelines.candidate import NotApplicableError
from harness.pipelines.comparison import compare_logits, compare_prompt, divergence, step_errors, transcribe
from harness.pipelines.embedding import compare_tables
from harness.pipelines.graphs import NO_BATCH, Graphs
from harness.pipelines.passes import Pass
from harness.pipelines.session import Session
from harness.pipelines.shared_encoder import encoder_digest
from harness.pipelines.twin_decoders import worst_of
from harness.trace import CandidateProfile, Window

# An uncached pass rounds all positions on one scale, and so more coarsely than a cached step does.
_DYNAMIC_SCALES = 4


class DecoderGraphs(Graphs):
    @cached_property
    def drivers(self) -> list[Driver]:
        return drivers_for(self.ports, self.family.anatomy())

    @cached_property
    def _shares_encoder(self) -> bool:
        digest = self.reference_profile.encoder_digest
        return bool(digest) and digest == encoder_digest(self.family, self.model)

    def profile(self, seed: Case, tensors: Tensors) -> CandidateProfile:
        profile = super().profile(seed, tensors)
        whereabouts.enter("embed")
        driver = self.drivers[0]
        try:
            compare_tables(profile, self.spec, driver, tensors, self.reference_family)
        except Exception as error:
            # What the graphs themselves raise is dealt with inside, so this is a fault of ours.
            raise CannotCheckError(f"its embedding tables cannot be compared: {explain(error)}") from None
        return profile

    def run_pass(self, window: Window, features: Tensors, reference: Pass, item: Item, free: bool) -> Window:
        drivers = [driver for driver in self.drivers if reference.rows == 1 or driver.takes_batch(features)]
        if not drivers:
            raise NotApplicableError(NO_BATCH)
        whereabouts.enter("encoder")
        encodings = {driver.encoder: driver for driver in drivers}
        encoded = {port: self._encode(driver, features, reference) for port, driver in encodings.items()}
        errors = [
            relative_error(outputs[name], expected)
            for outputs in encoded.values()
            for name, expected in reference.encoded.items()
            if name in outputs
        ]
        if errors:
            window.stage_errors["encoder"] = max(errors)
        results = []
        for driver in drivers:
            session = Session(driver, self.family.for_case(item.case), features, encoded[driver.encoder])
            result = window.model_copy(update={"graphs": driver.labels})
            logits = self._decode(result, session, reference, item.case, free)
            if self.is_reduced and driver.has_cache:
                self._check_cache(result, session, reference, logits)
            results.append(result)
        return worst_of(results, len(reference.path), self.spec.limits)

    def _encode(self, driver: Driver, features: Tensors, reference: Pass) -> Tensors:
        if self._given_encoder:
            return reference.encoded
        # The batch probe is left to run our encoder graph itself.
        is_native_encoder = self.family.has_stock_encoder and "encoder" not in self.spec.user_graphs
        if self.spec.checkpoint and is_native_encoder and reference.rows == 1 and self._shares_encoder:
            hidden = reference.encoded[HIDDEN]
            return {HIDDEN: hidden} | self.family.encoder_outputs(self.model, hidden)
        encoded = driver.encode(features)
        if self.spec.checkpoint and "encoder" in self.spec.user_graphs:
            # Our torch decoder wants the cross-attention cache, which few encoders give.
            return self.family.encoder_outputs(self.model, encoded[HIDDEN]) | encoded
        return encoded

    def _decode(self, window: Window, session: Session, reference: Pass, case: Case, free: bool) -> Array:
        whereabouts.enter("prefill", 0)
        decoded = None
        if free:
            compare_prompt(window, self.family.for_case(case), session.after, reference)
            decoded = session.decode(window.prompt)
        if decoded and decoded.logits and (window.prompt, decoded.path) == (reference.prompt, reference.path):
            logits = np.stack(decoded.logits, axis=1)
        else:
            logits = session.force(reference.prompt, reference.path)
        whereabouts.enter("prefill", 0)
        compare_logits(window, logits, reference, self.is_reduced)
        if decoded:
            transcribe(window, self.family, decoded.path)
            window.divergence = divergence(self.reference_family.for_case(case), decoded.path, logits, reference)
        return logits

    def _check_cache(self, window: Window, session: Session, reference: Pass, cached: Array) -> None:
        """A wiring fault moves the cached steps further from the uncached pass than rounding does."""
        uncached = _uncached(session, reference, cached)
        window.cache_errors = step_errors(cached, uncached)
        noise = step_errors(_uncached(session.shaken(), reference, cached), uncached)
        # What the user's own back end does cannot be seen.
        is_dynamic = self.spec.user_graphs or any(
            file.quantises_dynamically for file in self.spec.graph_files if "logits" in file.outputs
        )
        window.cache_noise = [value * (_DYNAMIC_SCALES if is_dynamic else 1) for value in noise]


def _uncached(session: Session, reference: Pass, cached: Array) -> Array:
    steps = len(reference.path)
    logits = session.uncached(reference.prompt + reference.path[:-1])[:, -steps:]
    if logits.shape[1] == steps:
        return logits
    # The graph gives only its last position, so each of the first steps gets a pass of its own.
    logits = cached.copy()
    for step in range(min(steps, budget.RUN + 1)):
        logits[:, step] = session.uncached(reference.prompt + reference.path[:step])[:, -1]
    return logits
