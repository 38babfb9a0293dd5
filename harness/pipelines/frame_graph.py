"""A candidate that is one graph, which scores every frame in a single pass."""

from harness import whereabouts
from harness.arrays import Tensors, log_softmax
from harness.cases.item import Item
from harness.graphs.layouts.choice import frames_for
from harness.graphs.layouts.driver import encodes_batch
from harness.pipelines.candidate import NotApplicableError
from harness.pipelines.comparison import compare_logits, divergence, transcribe
from harness.pipelines.graphs import NO_BATCH, Graphs
from harness.pipelines.passes import Pass
from harness.trace import Window


class FrameGraph(Graphs):
    def run_pass(self, window: Window, features: Tensors, reference: Pass, item: Item, free: bool) -> Window:
        frames = frames_for(self.ports)
        if reference.rows > 1 and not encodes_batch(frames.graph, features):
            raise NotApplicableError(NO_BATCH)
        whereabouts.enter("encoder")
        logits = frames.scores(features)
        if frames.gives_log_probabilities and logits.shape == reference.logits.shape:
            logits = logits + (reference.logits - log_softmax(reference.logits))
        compare_logits(window, logits, reference, self.is_reduced)
        if free:
            path = logits[0].argmax(-1).tolist()
            transcribe(window, self.family, path)
            window.divergence = divergence(self.reference_family, path, logits, reference)
        return window
