"""A model as graphs: torch modules, ONNX files, the user's own back ends, or a mix."""

from harness.runtimes.graphs.runtime import Graphs

RUNTIME = Graphs
