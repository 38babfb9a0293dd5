"""An architecture's default config, with its sizes made tiny and its ids those of a tokenizer."""

import re
from typing import Any

import transformers as hf

from harness.families import supported

WIDTH = 16
_SIZES = {
    r"hidden_size|d_model|hidden_dim|.*_hidden_size|output_dim": WIDTH,
    r".*intermediate_size|.*ffn_dim|d_ff": 2 * WIDTH,
    r"(num_)?(hidden_|(speech_)?(en|de)coder_)?layers": 2,
    r"(num_)?((speech_)?(en|de)coder_)?(num_)?(attention_|key_value_)?heads": 2,
    r"head_dim|d_kv|dim_head": WIDTH // 2,
    r".*conv_channels|num_conv_pos_embeddings": 8,
    r"num_conv_pos_embedding_groups|num_experts|n_routed_experts|num_experts_per_tok": 2,
    r"(en|de)coder_sparse_step|num_sparse_(en|de)coder_layers": 1,
}
_DEPTHS = ("encoder_layers", "decoder_layers", "num_layers", "num_decoder_layers", "speech_encoder_layers")
# The stock config works these out from the sizes.
_DERIVED = ("layer_types", "num_feat_extract_layers")
_ENCODER = {"depths": [1] * 7, "num_filters": 1}
_PARTICULAR: dict[str, dict[str, Any]] = {
    "blip_2_qformer": {"cross_attention_frequency": 1},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 1, "word_boundary_layer": 1},
    "fsmt": {"langs": ["es", "en"]},
    "fun_asr_nano_encoder": {"num_timestamp_prediction_layers": 1},
    "fun_asr_nano": {"adaptor_config.intermediate_size": WIDTH // 4},
    "granite_speech": {"has_lora_adapter": False},
    "granite_speech_plus": {"has_lora_adapter": False, "projector_config.encoder_hidden_size": 3 * WIDTH},
    "granite_speech_plus_encoder": {"cat_hidden_layers": [0, 1]},
    "led": {"attention_window": 8},
    "moonshine_streaming_encoder": {"sliding_windows": [[16, 4], [16, 0]]},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention"],
        **{"mamba_num_heads": 2, "mamba_head_dim": WIDTH, "n_groups": 1, "ssm_state_size": 4, "chunk_size": 16},
    },
    "pegasus_x": {"block_size": 8, "num_global_tokens": 2},
    "vibevoice_acoustic_tokenizer_encoder": _ENCODER,
    "voxtral_encoder": {"intermediate_size": 4 * WIDTH},
}


def _shrunk(table: dict[str, Any], ids: dict[str, int]) -> dict[str, Any]:
    def shrink(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrunk(value, ids)
        if key == "conv_dim":
            return [8] * len(value)
        sizes = (size for pattern, size in _SIZES.items() if value and re.fullmatch(pattern, str(key)))
        return ids.get(key, next(sizes, value))

    table = {key: shrink(key, value) for key, value in table.items() if key not in _DERIVED}
    for path, value in _PARTICULAR.get(table.get("model_type"), {}).items():
        outer, _, key = path.rpartition(".")
        (table[outer] if outer else table)[key] = value
    return table


def tiny_config(model_type: str, front_end: Any, tokenizer: Any) -> Any:
    # M2M100's tokenizer does not count its languages.
    size = max([len(tokenizer) - 1, *getattr(tokenizer, "lang_code_to_id", {}).values()]) + 1
    pad = tokenizer.pad_token_id
    end = next(
        token for token in (tokenizer.eos_token_id, getattr(tokenizer, "sep_token_id", None), 0) if token is not None
    )
    start = tokenizer.bos_token_id or end
    ids = dict.fromkeys(("vocab_size", "decoder_vocab_size", "src_vocab_size", "tgt_vocab_size"), size)
    ids |= {"pad_token_id": pad, "blank_token_id": 0, "eos_token_id": end}
    ids |= {"forced_eos_token_id": end}
    ids |= dict.fromkeys(("bos_token_id", "decoder_start_token_id"), start)
    for part in ("audio", "audio_bos", "audio_eos"):
        if token := getattr(front_end, f"{part}_token", None):
            ids |= dict.fromkeys((f"{part}_token_id", f"{part}_token_index"), tokenizer.convert_tokens_to_ids(token))
    if model_type not in supported():
        # Only a split into graphs can mix up layers, and each one takes time to load.
        ids |= dict.fromkeys(_DEPTHS, 1)
    if model_type.endswith(("_rnnt", "_tdt")):
        ids |= {"blank_token_id": size - 1, "num_mel_bins": front_end.feature_extractor.feature_size}
    table = _shrunk(hf.AutoConfig.for_model(model_type).to_dict(), ids)
    if table.get("is_encoder_decoder"):
        table |= {"decoder_start_token_id": start, "pad_token_id": pad, "eos_token_id": end}
    if model_type == "voxtral":
        table["audio_token_id"] = front_end.audio_token_id
    return hf.AutoConfig.for_model(**table)
