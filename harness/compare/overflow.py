"""Whether a graph's fp16 tensors stay in range. ONNX Runtime's CPU provider computes in fp32, and hides it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from harness.arrays import Tensors
from harness.crashes import current_stage
from harness.decoding.search import Steps
from harness.errors import CannotCheckError, describe, require_resources
from harness.families.kinds.family import Family
from harness.graphs.onnx_files import OrtGraph
from harness.graphs.protocol import Graph, Operation, graphs_run_by
from harness.recording import Call
from harness.runtimes.offers import GivesLogits
from harness.trace import Overflow


class _Overflowed(Exception):
    pass


def first_overflow(run: Callable[[], object]) -> Overflow | None:
    """Runs the ONNX graphs that `run` calls node by node, so that each tensor is held in its declared type."""
    found: list[Overflow] = []

    def show(label: str, operation: Operation) -> None:
        if value := operation.overflow():
            stage, step = current_stage()
            found.append(Overflow(node=operation.node or "", file=label, value=value, stage=stage, step=step))
            raise _Overflowed

    def runner(graph: Graph, label: str, feed: Tensors) -> Tensors:
        if not isinstance(graph, OrtGraph):
            return graph.run(feed)
        try:
            return graph.run_showing(feed, partial(show, label))
        except _Overflowed:
            raise
        except Exception as error:
            require_resources(error)
            raise CannotCheckError(
                f"{label}: the range of its fp16 tensors cannot be checked: {describe(error)}"
            ) from None

    with suppress(_Overflowed), graphs_run_by(runner):
        run()
    return next(iter(found), None)


def overflow_in_call(runtime: GivesLogits, family: Family, call: Call) -> Overflow | None:
    def run() -> None:
        for session in runtime.start(family, call.features, None):
            if isinstance(session, Steps):
                # One pass holds the values of all steps, and two steps show that the cached graph runs alike.
                session.uncached(call.prompt + call.path[:-1])
            session.logits(call.prompt, call.path[: 2 if isinstance(session, Steps) else None])

    return first_overflow(run)
