"""Every trial. A fault's stage is the first thing that it changes, whatever the gate says."""

from benchmarks.faults.catalogue import (
    caches,
    conversions,
    embeddings,
    features,
    graph_outputs,
    harmless,
    lengths,
    long_form,
    masks,
    merges,
    precision,
    references,
    rules,
    scales,
    text,
    tracing,
    transducers,
)

_KINDS = (
    *(rules.fault, lengths.fault, masks.fault, features.fault, precision.fault, caches.fault, tracing.fault),
    *(merges.fault, references.fault, scales.fault, text.fault, features.loading_fault, embeddings.fault),
    *(graph_outputs.fault, long_form.fault, conversions.in_ctranslate2, conversions.in_openvino, transducers.fault),
    *(harmless.change, embeddings.change, graph_outputs.change, long_form.change, conversions.change),
    transducers.change,
)
TRIALS = [trial for kind in _KINDS for trial in kind.trials]
