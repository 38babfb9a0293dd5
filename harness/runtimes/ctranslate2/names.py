"""Where CTranslate2's converter puts each weight of a transformers model."""

import re

_LAYER = re.compile(r"(encoder|decoder)\.(?:layers\.(\d+)|block\.(\d+)\.layer\.(\d))\.(.+)")
# With each, its place among the layers that share one matrix.
_IN_A_LAYER = {
    "self_attn.q": ("self_attention/linear_0", 0),
    "self_attn.k": ("self_attention/linear_0", 1),
    "self_attn.v": ("self_attention/linear_0", 2),
    "self_attn.o": ("self_attention/linear_1", 0),
    "encoder_attn.q": ("attention/linear_0", 0),
    "encoder_attn.k": ("attention/linear_1", 0),
    "encoder_attn.v": ("attention/linear_1", 1),
    "encoder_attn.o": ("attention/linear_2", 0),
    "fc1": ("ffn/linear_0", 0),
    "wi_1": ("ffn/linear_0_noact", 0),
    "fc2": ("ffn/linear_1", 0),
    "self_attn_layer_norm": ("self_attention/layer_norm", 0),
    "encoder_attn_layer_norm": ("attention/layer_norm", 0),
    "final_layer_norm": ("ffn/layer_norm", 0),
    "self_attn.relative_attention_bias": ("self_attention/relative_attention_bias", 0),
}
# T5's names and BART's longer ones, as the keys above have them.
_SPELLINGS = {
    "SelfAttention": "self_attn",
    "EncDecAttention": "encoder_attn",
    r"DenseReluDense\.wi(_0)?$": "fc1",
    r"DenseReluDense\.wo": "fc2",
    r"DenseReluDense\.": "",
    "(ut)?_proj$": "",
}
_OUTSIDE_THE_LAYERS = {
    "shared": "encoder/embeddings_0",
    "encoder.embed_tokens": "encoder/embeddings_0",
    "decoder.embed_tokens": "decoder/embeddings",
    "lm_head": "decoder/projection",
    "proj_out": "decoder/projection",
}


def place_of(name: str) -> tuple[str, int] | None:
    """The variable, and which of the layers stacked in it. None for a weight that we know no place for."""
    if name == "final_logits_bias":
        return "decoder/projection/bias", 0
    module, _, kind = name.removeprefix("model.").rpartition(".")
    if not (match := _LAYER.fullmatch(module)):
        variable, part = _OUTSIDE_THE_LAYERS.get(module, module.replace("final_", "").replace(".", "/")), 0
    else:
        side, layer, block, sublayer, inner = match.groups()
        if inner == "layer_norm":
            norms = ["self_attn", *["encoder_attn"] * (side == "decoder"), "final"]
            inner = f"{norms[int(sublayer)]}_layer_norm"
        for spelling, usual in _SPELLINGS.items():
            inner = re.sub(spelling, usual, inner)
        if inner not in _IN_A_LAYER:
            return None
        variable, part = _IN_A_LAYER[inner]
        variable = f"{side}/layer_{layer or block}/{variable}"
    if variable.endswith("relative_attention_bias"):
        return variable, part
    return f"{variable}/{({'weight': 'gamma', 'bias': 'beta'}.get(kind, kind)) if 'norm' in variable else kind}", part
