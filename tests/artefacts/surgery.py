"""Small changes to files that exist already: to fit another contract, or to plant a fault."""

import shutil

import onnx
import onnx.parser

from devkit.graphs import edited_model, rename_tensors


def copy_of(source, target, *graphs):
    """A folder with all the configs of `source`, and only the named graphs."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.onnx"), dirs_exist_ok=True)
    for name in graphs:
        shutil.copy(source / f"{name}.onnx", target)
    return target


def edit_graph(file, *changes, to=None):
    with edited_model(file, to) as model:
        for change in changes:
            change(model)
    return to or file


def rename(**names):
    return lambda model: rename_tensors(model.graph, names, declared=True)


def batch_of_one(model):
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1


def in_front(text):
    """Puts a graph in ONNX's text format before the model. Its outputs take the place of inputs of their names."""
    front = onnx.parser.parse_graph(text)

    def change(model):
        graph = model.graph
        taken = {value.name for value in (*front.input, *front.output)}
        inputs = [*front.input, *(value for value in graph.input if value.name not in taken)]
        nodes = [*front.node, *graph.node]
        del graph.input[:], graph.node[:]
        graph.input.extend(inputs)
        graph.node.extend(nodes)

    return change


def retype(name, declaration, body):
    """Declares an input anew. `body` computes `inner`, which the model reads in its place."""
    own = f"{name}_inner"
    front = in_front(f"g ({declaration} {name}) => (float {own}) {{ {body.replace('inner', own)} }}")

    def change(model):
        rename(**{name: own})(model)
        front(model)

    return change


def late_by_one(model):
    """Whisper's position table, read one row too late. In the cached decoder alone, the first step stays exact."""
    for tensor in model.graph.initializer:
        if "embed_positions" in tensor.name:
            rows = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(rows[[*range(1, len(rows)), 0]], tensor.name))
            return
    raise LookupError("no position table")


def cut_off_head(decoder, folder):
    """Cuts a decoder into `body.onnx` and `head.onnx`, before its last matrix product."""
    model = onnx.shape_inference.infer_shapes(onnx.load(decoder))
    seam = [node for node in model.graph.node if node.op_type == "MatMul"][-1].input[0]
    inputs, (logits, *cache) = ([value.name for value in values] for values in (model.graph.input, model.graph.output))
    extractor = onnx.utils.Extractor(model)
    onnx.save(extractor.extract_model(inputs, [seam, *cache]), folder / "body.onnx")
    onnx.save(extractor.extract_model([seam], [logits]), folder / "head.onnx")
