"""One graph from audio to a score for every label at every frame (CTC)."""

from harness.arrays import Array, Tensors
from harness.graphs.feeding import Port
from harness.graphs.layouts.driver import encoder_feed


class Frames:
    def __init__(self, graph: Port) -> None:
        self.graph = graph
        self.gives_log_probabilities = "logits" not in graph.output_names and any(
            name in graph.output_names for name in ("logprobs", "log_probs")
        )

    def scores(self, features: Tensors) -> Array:
        outputs = self.graph.run(encoder_feed(self.graph, features))
        return self.graph.main_output(outputs, "logits", "logprobs", "log_probs")
