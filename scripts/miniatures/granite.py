"""Granite Speech 3.3, with its LoRA adapter inside the checkpoint."""

import random
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from scripts.corpus import Clip, load_clips
from scripts.miniatures.speech import generate_text, learn_bpe, score, vary_length, with_answer
from scripts.training import Batch, fit

SYSTEM = (
    "Knowledge Cutoff Date: April 2024.\nToday's Date: April 9, 2025.\n"
    "You are Granite, developed by IBM. You are a helpful AI assistant"
)
AUDIO = "<|audio|>"
REQUEST = "can you transcribe the speech into a written format?"
WIDTH = 64


def new_processor() -> hf.GraniteSpeechProcessor:
    end = "<|end_of_text|>"
    tokenizer = hf.GPT2Tokenizer(
        **learn_bpe([end], [SYSTEM, REQUEST]), bos_token=end, eos_token=end, pad_token=end, unk_token=end
    )
    tokenizer.add_tokens(["<|start_of_role|>", "<|end_of_role|>", AUDIO], special_tokens=True)
    tokenizer.chat_template = Path(__file__).with_name("granite_chat.jinja").read_text()
    return hf.GraniteSpeechProcessor(hf.GraniteSpeechFeatureExtractor(), tokenizer)


def new_model(tokenizer: hf.PreTrainedTokenizerBase) -> hf.GraniteSpeechForConditionalGeneration:
    text = hf.GraniteConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=131072,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7},
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=1 / 16,  # one over the head size, as in the real model
        logits_scaling=8.0,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    encoder = hf.GraniteSpeechEncoderConfig(
        num_layers=2, hidden_dim=32, feedforward_mult=2, num_heads=2, output_dim=24, context_size=200
    )
    projector = hf.Blip2QFormerConfig(
        hidden_size=48,
        encoder_hidden_size=encoder.hidden_dim,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        cross_attention_frequency=1,
        initializer_range=0.1,
    )
    config = hf.GraniteSpeechConfig(
        text_config=text,
        encoder_config=encoder,
        projector_config=projector,
        audio_token_index=tokenizer.convert_tokens_to_ids(AUDIO),
        window_size=15,
        downsample_rate=5,
        initializer_range=0.1,
        has_lora_adapter=True,
    )
    model = hf.GraniteSpeechForConditionalGeneration(config)
    # The end token is also the padding, whose row starts at zero: its tied logit could never win.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.05)
    # Offset `logits_scaling`, or the logits stay too flat to learn from.
    torch.nn.init.constant_(model.model.language_model.norm.weight, 8.0)
    return model


def prompt(processor: hf.GraniteSpeechProcessor, audio: np.ndarray) -> Batch:
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": AUDIO + REQUEST}]
    text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return processor(text, torch.from_numpy(audio)[None], return_tensors="pt")


def save(adapted: PeftModel, folder: Path) -> None:
    """Write the adapter and the base apart: Granite's own `save_pretrained` garbles an adapted model."""
    # The published adapter's keys follow the module tree of transformers 4.
    adapter = {
        key.replace("model.model.language_model.", "model.language_model.model."): weight
        for key, weight in get_peft_model_state_dict(adapted).items()
    }
    adapted.unload().save_pretrained(folder)
    save_file(adapter, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    lora = adapted.active_peft_config
    lora.inference_mode = True
    lora.target_modules = sorted(lora.target_modules)  # a set would be written in any order
    lora.save_pretrained(folder)


def make(folder: Path) -> None:
    processor, clips = new_processor(), load_clips()
    model = new_model(processor.tokenizer)

    def heard(clip: Clip) -> Batch:
        return with_answer(prompt(processor, vary_length(clip.audio)), processor.tokenizer, clip.text)

    def read(clip: Clip) -> Batch:
        """Words of the transcript stand in for the audio, which teaches attention to look there."""
        batch = heard(clip)
        ids, words = batch["input_ids"], processor.tokenizer.encode(clip.text)
        slots = ids == model.config.audio_token_index
        ids[slots] = torch.tensor(random.choices(words, k=int(slots.sum())))
        return {"input_ids": ids, "labels": batch["labels"]}

    # As with the real model, the language model learns text first and is then frozen.
    fit(model, clips, read, epochs=90, rate=5e-3)
    with torch.no_grad():
        for clip in clips:  # give batch norm real statistics
            model.train()(**heard(clip))
    adapted = get_peft_model(model, LoraConfig(r=16, lora_alpha=8, target_modules=["q_proj", "v_proj"]))
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # start far from zero, so that the encoder comes to rely on the adapter
            torch.nn.init.normal_(weight, std=1.0)
    model.model.encoder.requires_grad_()
    model.model.projector.requires_grad_()
    fit(model, clips, heard, epochs=150, rate=3e-3)
    save(adapted, folder)
    processor.save_pretrained(folder)


def check(folder: Path) -> None:
    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    score(lambda audio: generate_text(model, processor.tokenizer, prompt(processor, audio)))
