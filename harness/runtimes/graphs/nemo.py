"""What would stop onnx-asr or sherpa-onnx on graphs in NeMo's layout, though they compute the right numbers."""

from collections.abc import Iterator

from harness.families.kinds.family import Family
from harness.graphs.discovery import Role, assign_roles
from harness.graphs.protocol import SIGNAL
from harness.specs import GraphFile, GraphsSpec
from harness.trace import Problem
from harness.wording import names


def unusable(spec: GraphsSpec, family: Family) -> Problem | None:
    """A folder is meant for the library whose vocabulary file it has."""
    roles, tables = assign_roles(spec.graph_files), family.own.export_config.vocabularies
    if "encoder" not in roles or not family.config.model_type.startswith("parakeet"):
        return None
    for library, is_meant, problems in (
        ("onnx-asr", "vocab.txt" in tables and "joiner" not in roles, _of_onnx_asr(roles)),
        ("sherpa-onnx", "tokens.txt" in tables or "joiner" in roles, _of_sherpa(roles, family)),
    ):
        if is_meant and (found := list(problems)):
            return Problem(code="runtime-cannot-use", message=f"{library} cannot use it: " + "\n".join(found))
    return None


def _of_onnx_asr(roles: dict[Role, GraphFile]) -> Iterator[str]:
    encoder, decoder = roles["encoder"], roles.get("decoder_with_past")
    if "length" not in encoder.inputs or encoder.inputs["length"].dtype != "int64":
        yield f"{encoder.path.name} must take an int64 `length`"
    if not decoder and "logprobs" not in encoder.outputs:
        yield f"{encoder.path.name} must name its output `logprobs`"
    for name, spec in decoder.inputs.items() if decoder else ():
        if name.startswith("input_states") and not (spec.shape and spec.shape[0] and spec.shape[-1]):
            yield f"it makes the first state from the declared shape of {name}, whose layers and width must be fixed"


def _of_sherpa(roles: dict[Role, GraphFile], family: Family) -> Iterator[str]:
    encoder, is_transducer = roles["encoder"], "decoder_with_past" in roles
    if is_transducer and "joiner" not in roles:
        # A decoder_joint is only onnx-asr's, whatever lies beside it.
        return
    if not is_transducer and next(iter(encoder.inputs)) != SIGNAL:
        yield f"it binds tensors by position, and {SIGNAL} must be the first input"
    if is_transducer and "tokens.txt" not in family.own.export_config.vocabularies:
        yield "the folder has no tokens.txt"
    # A transducer's size leaves out its blank.
    expected: dict[str, object] = {
        "normalize_type": "per_feature",
        "vocab_size": family.config.vocab_size - is_transducer,
    }
    expected["subsampling_factor"] = family.config.encoder_config.subsampling_factor
    if is_transducer:
        expected |= {
            "pred_rnn_layers": family.config.num_decoder_layers,
            "pred_hidden": family.config.decoder_hidden_size,
        }
    else:
        # It must be there, and scripts differ on whether it counts the blank.
        expected["vocab_size"] = encoder.metadata.get("vocab_size", expected["vocab_size"])
    wrong = [
        f"{key} is {encoder.metadata.get(key) or 'missing'}, not {value}"
        for key, value in expected.items()
        if encoder.metadata.get(key) != str(value)
    ]
    if wrong:
        yield f"in the metadata of {encoder.path.name}, {names(wrong, 8)}"
        yield "Write the metadata as sherpa-onnx's export script does."
