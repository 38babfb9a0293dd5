"""The Granite miniature in other runtimes' layouts, built from their descriptions around our export's weights."""

import json
import shutil

import numpy as np
import onnx
import torch
from transformers import AutoProcessor

from devkit.projects import MODELS
from harness.families.granite_speech import GraniteSpeech
from tests.artefacts.hand_made import export
from tests.artefacts.surgery import batch_of_one, copy_of, edit_graph, in_front, rename

_MASK_TO_BIAS = """
g (float[batch, tokens, width] inputs_embeds, int64[batch, total] attention_mask)
=> (float attn_bias {positions_output}) {{
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    second = Constant <value_ints = [1]> ()
    middle = Constant <value_ints = [1, 2]> ()
    open = Constant <value_float = 0.0> ()
    shut = Constant <value_float = -1e30> ()
    mask_shape = Shape (attention_mask)
    embeds_shape = Shape (inputs_embeds)
    n_total = Gather (mask_shape, one)
    n_new = Gather (embeds_shape, one)
    n_past = Sub (n_total, n_new)
    keys = Range (zero, n_total, one)
    queries = Range (n_past, n_total, one)
    column = Unsqueeze (queries, second)
    causal = LessOrEqual (keys, column)
    real = Cast <to = 9> (attention_mask)
    real_keys = Unsqueeze (real, middle)
    visible = And (causal, real_keys)
    attn_bias = Where (visible, open, shut)
    {positions}
}}"""
_POSITIONS = """
    rows_shape = Shape <end = 2> (inputs_embeds)
    position_ids = Expand (queries, rows_shape)"""


def onnx_asr_layout(ours, folder):
    """Batch of one, with prompt ids, end ids and a token table in place of all of transformers' files."""
    folder.mkdir()
    for name in ("encoder", "embed_tokens", "decoder"):
        edit_graph(ours / f"{name}.onnx", batch_of_one, to=folder / f"{name}.onnx")
    processor = AutoProcessor.from_pretrained(MODELS / "granite-mini")
    tokenizer, audio = processor.tokenizer, processor.audio_token
    turns = {"system": GraniteSpeech.default_system, "user": audio + GraniteSpeech.default_prompt}
    chat = [{"role": role, "content": text} for role, text in turns.items()]
    text = processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prefix, suffix = tokenizer(text.split(audio))["input_ids"]
    config = {"prompt_prefix_ids": prefix, "prompt_suffix_ids": suffix, "eos_token_ids": [tokenizer.eos_token_id]}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "speech-llm", "max_sequence_length": 512}))
    (folder / "vocab.json").write_text(json.dumps(tokenizer.get_vocab()))
    return folder


def with_raw_audio(source, folder, periodic=True):
    """The same with the features computed inside the encoder graph."""
    shutil.copytree(source, folder)
    filters = AutoProcessor.from_pretrained(MODELS / "granite-mini").audio_processor.mel_filters.mel_scale.fb
    window = torch.nn.functional.pad(torch.hann_window(400, periodic, dtype=torch.float64), (56, 56))
    waves = torch.fft.rfft(torch.diag(window)).T
    kernels = torch.cat([waves.real, waves.imag]).float()[:, None]

    def features(samples):
        padded = torch.nn.functional.pad(samples[None], (256, 256), mode="reflect")
        real, imaginary = torch.conv1d(padded, kernels, stride=160).square().chunk(2, dim=1)
        log_mel = ((real + imaginary).mT @ filters).clamp(min=1e-10).log10()
        log_mel = torch.maximum(log_mel, log_mel.amax(dim=(1, 2), keepdim=True) - 8) / 4 + 1
        return log_mel[:, torch.arange(log_mel.shape[1] // 2 * 2)].reshape(1, -1, 160)

    samples = {"input_features": (torch.zeros(1, 16000), {1: "samples"})}
    export(folder / "front" / "mel.onnx", None, features, samples, ["mel"])
    front = onnx.compose.add_prefix(onnx.load(folder / "front" / "mel.onnx"), "mel/", rename_inputs=False)
    encoder = onnx.load(folder / "encoder.onnx")
    rename(input_features="stacked")(encoder)
    front.opset_import[0].version, front.ir_version = encoder.opset_import[0].version, encoder.ir_version
    onnx.save(onnx.compose.merge_models(front, encoder, [("mel/mel", "stacked")]), folder / "encoder.onnx")
    return folder


def transformers_js_layout(ours, folder, takes_positions):
    graphs = copy_of(ours, folder) / "onnx"
    graphs.mkdir()
    (folder / "equivalence.json").unlink(missing_ok=True)
    shutil.copy(ours / "embed_tokens.onnx", graphs)
    edit_graph(ours / "encoder.onnx", rename(audio_embeds="audio_features"), to=graphs / "audio_encoder.onnx")
    output, nodes = ("", "") if takes_positions else (", int64 position_ids", _POSITIONS)
    mask = in_front(_MASK_TO_BIAS.format(positions_output=output, positions=nodes))
    edit_graph(ours / "decoder.onnx", mask, to=graphs / "decoder_model_merged.onnx")
    return folder


_MASK_AS_A_LENGTH = """
g (int64[batch, total] attention_mask) => (int64 ones_first) {
    unit = Constant <value_int = 1> ()
    along = Constant <value_ints = [1]> ()
    length = ReduceSum (attention_mask, along)
    all_ones = Max (attention_mask, unit)
    places = CumSum (all_ones, unit)
    within = LessOrEqual (places, length)
    ones_first = Cast <to = 7> (within)
}"""


def as_with_group_query_attention(model):
    """Reads the mask as that operator does, as a length. The operator is there too, on made-up inputs."""
    rename(attention_mask="ones_first")(model)
    in_front(_MASK_AS_A_LENGTH)(model)
    made_up = {"q": np.ones((1, 1, 8), "f"), "past": np.zeros(1, "i"), "all": np.ones(1, "i")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in made_up.items())
    inputs, outputs = ["q", "q", "q", "", "", "past", "all"], ["attended", "keys_after", "values_after"]
    heads = {"num_heads": 1, "kv_num_heads": 1}
    model.graph.node.append(
        onnx.helper.make_node("GroupQueryAttention", inputs, outputs, domain="com.microsoft", **heads)
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
