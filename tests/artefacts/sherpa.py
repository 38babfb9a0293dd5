"""Whisper and a transducer in sherpa-onnx's layouts, which tests have sherpa-onnx itself load."""

import base64

import onnx
import torch
from torch.nn.functional import gelu
from transformers import AutoModelForRNNT, AutoModelForTDT, AutoTokenizer, WhisperForConditionalGeneration
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.artefacts.hand_made import Part
from tests.artefacts.surgery import edit_graph

_CROSS = ["n_layer_cross_k", "n_layer_cross_v"]
_CACHES = ["n_layer_self_k_cache", "n_layer_self_v_cache"]


def _attend(attention, states, keys, values, bias=0.0):
    query, key, value = (
        rows.reshape(rows.shape[0], -1, attention.num_heads, attention.head_dim).transpose(1, 2)
        for rows in (attention.q_proj(states), keys, values)
    )
    weights = (query @ key.transpose(2, 3) * attention.scaling + bias).softmax(-1)
    return attention.out_proj((weights @ value).transpose(1, 2).flatten(2))


def sherpa_whisper(name, folder):
    model = WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager").requires_grad_(False)
    config, decoder = model.config, model.model.decoder

    def encode(mel):
        encoder = model.model.encoder
        states = gelu(encoder.conv2(gelu(encoder.conv1(mel)))).transpose(1, 2)
        states = states + encoder.embed_positions.weight[: states.shape[1]]
        for layer in encoder.layers:
            states = layer(states, None)
        hidden = encoder.layer_norm(states)
        attentions = [layer.encoder_attn for layer in decoder.layers]
        return torch.stack([a.k_proj(hidden) for a in attentions]), torch.stack([a.v_proj(hidden) for a in attentions])

    def decode(tokens, self_k, self_v, cross_k, cross_v, offset):
        positions = offset + torch.arange(tokens.shape[1])
        slots = torch.arange(config.max_target_positions)
        writes = (slots[:, None] == positions).float()
        bias = (slots > positions[:, None]).float() * -1e9
        states, keys, values = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions], [], []
        for i, layer in enumerate(decoder.layers):
            normed = layer.self_attn_layer_norm(states)
            keys.append(self_k[i] + writes @ layer.self_attn.k_proj(normed))
            values.append(self_v[i] + writes @ layer.self_attn.v_proj(normed))
            states = states + _attend(layer.self_attn, normed, keys[i], values[i], bias)
            states = states + _attend(layer.encoder_attn, layer.encoder_attn_layer_norm(states), cross_k[i], cross_v[i])
            states = states + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(states))))
        return model.proj_out(decoder.layer_norm(states)), torch.stack(keys), torch.stack(values)

    def export(part, compute, inputs, outputs):
        axes = {key: {1 if "layer" in key else 0: "batch"} for key in inputs if key != "offset"}
        axes |= {"tokens": {0: "batch", 1: "tokens"}} if "tokens" in inputs else {}
        axes |= {key: axes[key] | {2: "frames"} for key in ("mel", *_CROSS) if key in inputs}
        names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(
            Part(model, compute), tuple(inputs.values()), folder / f"tiny-{part}.onnx", dynamo=False, **names
        )

    def per_layer(length):
        return torch.zeros(config.decoder_layers, 1, length, config.d_model)

    folder.mkdir(exist_ok=True)
    export("encoder", encode, {"mel": torch.zeros(1, config.num_mel_bins, 3000)}, _CROSS)
    inputs = {"tokens": torch.ones(1, 3, dtype=torch.long)}
    inputs |= {f"in_{cache}": per_layer(config.max_target_positions) for cache in _CACHES}
    inputs |= {cross: per_layer(config.max_source_positions) for cross in _CROSS} | {"offset": torch.tensor([0])}
    export("decoder", decode, inputs, ["logits", *(f"out_{cache}" for cache in _CACHES)])
    edit_graph(folder / "tiny-encoder.onnx", metadata(**_ids(model.generation_config), **_sizes(config)))
    tokenizer = AutoTokenizer.from_pretrained(name)
    write_tokens(tokenizer, tokenizer.eos_token_id, folder / "tiny-tokens.txt")
    return folder


def sherpa_transducer(source, folder):
    """Traced as NeMo traces it: the decoder's states get the tracer's names, and the joiner ends in a log-softmax."""
    is_tdt = "tdt" in source.name
    model = (AutoModelForTDT if is_tdt else AutoModelForRNNT).from_pretrained(source, attn_implementation="eager")
    config, width = model.config, model.config.decoder_hidden_size

    def encode(signal, length):
        output = model.encoder(signal.transpose(1, 2), torch.arange(signal.shape[2]) < length[:, None])
        return output.last_hidden_state.transpose(1, 2), output.attention_mask.sum(-1)

    def predict(targets, length, *states):
        predicted, states = model.decoder.lstm(model.decoder.embedding(targets), states)
        return predicted.transpose(1, 2), length + 0, *states

    def join(heard, predicted):
        heard = model.encoder_projector(heard.transpose(1, 2))
        predicted = model.decoder.decoder_projector(predicted.transpose(1, 2))
        return model.joint(predicted[:, None], heard[:, :, None]).log_softmax(-1)

    def export(part, compute, inputs, outputs, axes):
        names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(Part(model, compute), tuple(inputs.values()), folder / f"{part}.onnx", dynamo=False, **names)

    folder.mkdir()
    encoder = config.encoder_config
    inputs = {"audio_signal": torch.zeros(2, encoder.num_mel_bins, 101), "length": torch.tensor([100, 60])}
    export("encoder", encode, inputs, ["outputs", "encoded_lengths"], {"audio_signal": [0, 2], "length": [0]})
    inputs = {"targets": torch.ones(1, 1, dtype=torch.int32), "target_length": torch.ones(1, dtype=torch.int32)}
    inputs |= {name: torch.zeros(config.num_decoder_layers, 1, width) for name in ("states.1", "onnx::Slice_3")}
    axes = {"targets": [0], "target_length": [0], "states.1": [1], "onnx::Slice_3": [1]}
    export("decoder", predict, inputs, ["outputs", "prednet_lengths", "states", "v162"], axes)
    inputs = {"encoder_outputs": torch.zeros(1, encoder.hidden_size, 1), "decoder_outputs": torch.zeros(1, width, 1)}
    export("joiner", join, inputs, ["outputs"], {name: [0] for name in inputs})
    facts = metadata(
        model_type="EncDecRNNTBPEModel",
        url=f"https://example.com/{source.name}",
        vocab_size=config.vocab_size - 1,
        normalize_type="per_feature",
        pred_rnn_layers=config.num_decoder_layers,
        pred_hidden=width,
        subsampling_factor=encoder.subsampling_factor,
        feat_dim=encoder.num_mel_bins,
    )
    edit_graph(folder / "encoder.onnx", facts)
    tokens = [*AutoTokenizer.from_pretrained(source).convert_ids_to_tokens(range(config.blank_token_id)), "<blk>"]
    (folder / "tokens.txt").write_text("".join(f"{token} {i}\n" for i, token in enumerate(tokens)), encoding="utf-8")
    return folder


def metadata(**entries):
    def change(model):
        known = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, known | {key: str(value) for key, value in entries.items()})

    return change


def _sizes(config):
    return {
        "model_type": "whisper-tiny",
        "n_mels": config.num_mel_bins,
        "n_vocab": config.vocab_size,
        "n_text_layer": config.decoder_layers,
        "n_text_ctx": config.max_target_positions,
        "n_text_state": config.d_model,
    }


def _ids(generation):
    start = generation.decoder_start_token_id, generation.lang_to_id["<|en|>"], generation.task_to_id["transcribe"]
    return generation.task_to_id | {
        "sot_sequence": ",".join(map(str, start)),
        "blank_id": 220,
        "no_speech": generation.no_timestamps_token_id - 1,
        "sot": generation.decoder_start_token_id,
        "eot": generation.eos_token_id,
        "no_timestamps": generation.no_timestamps_token_id,
        "is_multilingual": 1,
        "all_language_codes": ",".join(token.strip("<|>") for token in generation.lang_to_id),
        "all_language_tokens": ",".join(map(str, generation.lang_to_id.values())),
    }


def write_tokens(tokenizer, count, file):
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = tokenizer.convert_ids_to_tokens(range(count))
    encoded = (base64.b64encode(bytes(map(byte_of.get, token))).decode() or "=" for token in tokens)
    file.write_text("".join(f"{token} {number}\n" for number, token in enumerate(encoded)))
