"""Exports as people write them by hand: no cache, and no configs beside the graphs."""

import json

import torch
from torch.export import Dim
from transformers import MarianMTModel, MoonshineForConditionalGeneration, Wav2Vec2ForCTC

from devkit.projects import MODELS


class Part(torch.nn.Module):
    def __init__(self, model, compute):
        super().__init__()
        self.model, self.compute = model, compute
        self.eval()

    def forward(self, *inputs):
        return self.compute(*inputs)


def export(file, model, compute, inputs, outputs):
    """`inputs` gives each name an example and its free axes."""
    examples, axes = zip(*inputs.values(), strict=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    names = {"input_names": list(inputs), "output_names": outputs}
    torch.onnx.export(Part(model, compute), examples, file, dynamic_shapes=(axes,), verbose=False, **names)


def moonshine_two_graphs(folder):
    """Batch of one, no mask, bounded lengths and weights in sidecars."""
    model = MoonshineForConditionalGeneration.from_pretrained(MODELS / "moonshine-mini", attn_implementation="eager")
    audio = torch.zeros(1, 48000)

    def encode(samples):
        return model.model.encoder(samples).last_hidden_state

    def decode(ids, hidden):
        return model.proj_out(model.model.decoder(input_ids=ids, encoder_hidden_states=hidden, use_cache=False)[0])

    samples = {"input_values": (audio, {1: Dim("samples", min=2000, max=480000)})}
    export(folder / "encoder.onnx", model, encode, samples, ["encoder_hidden_states"])
    inputs = {
        "input_ids": (torch.tensor([[1, 10, 20]]), {1: Dim("tokens", min=1, max=512)}),
        "encoder_hidden_states": (encode(audio).detach(), {1: Dim("frames", min=4, max=2000)}),
    }
    export(folder / "decoder.onnx", model, decode, inputs, ["logits"])
    return folder


def marian_one_graph(folder):
    """The `forward()` of the whole model, as `transformers.onnx` exported it."""
    model = MarianMTModel.from_pretrained(MODELS / "marian-mini", attn_implementation="eager")
    inputs = {
        side + name: (torch.ones(2, length, dtype=torch.long), {0: "batch", 1: f"{side}length"})
        for side, length in (("", 7), ("decoder_", 3))
        for name in ("input_ids", "attention_mask")
    }

    def forward(*tensors):
        output = model(**dict(zip(inputs, tensors, strict=True)), use_cache=False)
        return output.logits, output.encoder_last_hidden_state

    export(folder / "model.onnx", model, forward, inputs, ["logits", "onnx::Shape_392"])
    return folder


def onnx_asr_wav2vec2(folder, normalises=True):
    """onnx-asr's `wav2vec2-ctc`: raw audio and its lengths in, log-probabilities out."""
    model = Wav2Vec2ForCTC.from_pretrained(MODELS / "wav2vec2-mini")

    def forward(samples, lengths):
        mask = torch.arange(samples.shape[1]) < lengths[:, None]
        if normalises:
            samples = (samples - (samples * mask).sum(1, keepdim=True) / lengths[:, None]) * mask
            samples = samples / (samples.square().sum(1, keepdim=True) / lengths[:, None] + 1e-7).sqrt()
        return model(samples * mask).logits.log_softmax(-1)

    inputs = {"input_values": (torch.randn(1, 16000), {1: "samples"}), "input_lengths": (torch.tensor([16000]), {})}
    export(folder / "model.onnx", model, forward, inputs, ["logprobs"])
    names = {"<pad>": "<blk>", "|": "▁"}
    ids = json.loads((MODELS / "wav2vec2-mini" / "vocab.json").read_bytes())
    (folder / "vocab.txt").write_text("".join(f"{names.get(token, token)} {i}\n" for token, i in ids.items()), "utf-8")
    stride = model.config.inputs_to_logits_ratio
    (folder / "config.json").write_text(json.dumps({"model_type": "wav2vec2-ctc", "subsampling_factor": stride}))
    return folder
