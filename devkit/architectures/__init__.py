"""A tiny random model of any architecture that writes text, saved with its own processor and with a LoRA adapter."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from transformers.models.auto import modeling_auto

from devkit.architectures.configs import tiny_config
from devkit.architectures.front_ends import FRONT_ENDS, any_text
from devkit.projects import our_rows, write_rows

_MAPPINGS = ("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CTC", "RNNT", "TDT")
CLASSES: dict[str, str] = {
    name: of
    for mapping in reversed(_MAPPINGS)
    for name, of in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items()
}
"""The class of each `model_type` in transformers' mappings of speech-to-text and text-to-text models."""
VARIANTS = {
    "nllb": ("m2m_100", "M2M100ForConditionalGeneration"),
    "mbart50": ("mbart", "MBartForConditionalGeneration"),
    "seamless_m4t_text": ("seamless_m4t", "SeamlessM4TForTextToText"),
    "seamless_m4t_v2_text": ("seamless_m4t_v2", "SeamlessM4Tv2ForTextToText"),
}
"""Models that share their `model_type` with another, and differ in tokenizer or class."""
_ADAPTED_LAYERS = 4
_WITHOUT_PEFT = ("granite_speech5_ctc",)
"""peft cannot wrap these, so a copy stands for the merged checkpoint."""
_WITHOUT_LANGUAGES = ("omniasr", "whisper")


def build(name: str, folder: Path) -> dict[str, Any]:
    """Gives the keys of a suite that checks it."""
    model_type, class_name = VARIANTS.get(name) or (name, CLASSES[name])
    (home := folder / "model").mkdir(parents=True)
    front_end = FRONT_ENDS.get(name, any_text)(home)
    front_end.save_pretrained(home)
    tokenizer = front_end.tokenizer if isinstance(front_end, hf.ProcessorMixin) else front_end
    torch.manual_seed(0)
    model = getattr(hf, class_name)(tiny_config(model_type, front_end, tokenizer))
    for weight in model.parameters():
        # At the stock scale, so small a model hardly depends on its input.
        if weight.requires_grad and weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    if model.can_generate():
        _set_generation(model, tokenizer)
    model.save_pretrained(home)
    suite: dict[str, Any] = {"model": home, "clips": _write_case(folder, name, takes_text=front_end is tokenizer)}
    if name in _WITHOUT_PEFT:
        return suite | {"merged": shutil.copytree(home, folder / "merged")}
    lora = LoraConfig(r=2, lora_alpha=1, target_modules=_targets(model), init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(folder / "adapter", save_embedding_layers=False)
    return suite | {"adapter": folder / "adapter"}


def _targets(model: Any) -> list[str]:
    """A few linear layers from the first to the last. WavLM reads its attention's weights, and so passes by LoRA."""
    head = model.get_output_embeddings()
    layers = [name for name, one in model.named_modules() if isinstance(one, torch.nn.Linear) and one is not head]
    layers = [name for name in layers if not name.startswith("wavlm") or "feed_forward" in name]
    return layers[:: max(len(layers) // _ADAPTED_LAYERS, 1)]


def _write_case(folder: Path, name: str, takes_text: bool) -> Path:
    (row,) = our_rows("es_1" if takes_text else "en_6")
    if name in _WITHOUT_LANGUAGES:
        del row["language"]
    return write_rows(folder / "clips.jsonl", [row])


def _set_generation(model: Any, tokenizer: Any) -> None:
    if model.config.model_type.endswith(("_rnnt", "_tdt")):
        size = model.config.vocab_size
        durations = [size + number for number, _ in enumerate(getattr(model.config, "durations", ()))]
        model.generation_config.update(decoder_start_token_id=size - 1, suppress_tokens=durations or None)
        return
    # No trained model writes these, and some give them a meaning of their own.
    markers = [tokenizer.pad_token_id, getattr(model.config, "audio_token_id", None)]
    banned = [token for token in markers if token not in (None, tokenizer.eos_token_id)]
    config = model.generation_config
    config.update(max_new_tokens=6, min_new_tokens=3, suppress_tokens=banned, _from_model_config=False)
    if model.config.model_type.startswith("seamless"):
        config.text_decoder_lang_to_code_id = {"eng": tokenizer.convert_tokens_to_ids("__eng__")}
