"""One ONNX graph that was rewritten from another."""

from harness.arrays import Tensors
from harness.crashes import enter_stage
from harness.graphs.onnx_files import open_onnx
from harness.graphs.output_error import pair
from harness.runtimes.offers import Host, NotApplicableError
from harness.specs import RewriteSpec


class Rewrite:
    def __init__(self, spec: RewriteSpec, host: Host) -> None:
        self.file = spec.graph_files[0]
        self._graph = open_onnx(self.file, spec, host.threads, self.file.path.name)

    def outputs(self, feed: Tensors, is_batch: bool) -> Tensors:
        if is_batch and not self._graph.takes_batches:
            raise NotApplicableError("the graph declares no batch axis")
        enter_stage("graph")
        return self._graph.run(pair(feed, self._graph.input_names))


RUNTIME = Rewrite
