"""Qwen2-Audio: a Whisper-like encoder before a language model, with no adapter."""

from pathlib import Path

import numpy as np
import transformers as hf
from transformers.models.whisper.modeling_whisper import sinusoids

from scripts.corpus import SAMPLE_RATE, Clip, load_clips
from scripts.miniatures.speech import generate_text, learn_bpe, score, vary_length, with_answer
from scripts.training import Batch, fit

SYSTEM = "You are a helpful assistant."
REQUEST = "Transcribe the audio."
POSITIONS_PER_SECOND = 50


def new_processor(seconds: int) -> hf.Qwen2AudioProcessor:
    """The processor brings the real chat template with it."""
    tokenizer = hf.Qwen2Tokenizer(**learn_bpe(["<|endoftext|>"], [SYSTEM, REQUEST]), eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    extractor = hf.WhisperFeatureExtractor(feature_size=128, chunk_length=seconds, return_attention_mask=True)
    return hf.Qwen2AudioProcessor(extractor, tokenizer)


def new_model(processor: hf.Qwen2AudioProcessor) -> hf.Qwen2AudioForConditionalGeneration:
    tokenizer = processor.tokenizer
    audio = hf.Qwen2AudioEncoderConfig(
        d_model=32,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=64,
        max_source_positions=POSITIONS_PER_SECOND * processor.feature_extractor.chunk_length,
        initializer_range=0.1,
    )
    text = hf.Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        initializer_range=0.1,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    config = hf.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=processor.audio_token_id)
    model = hf.Qwen2AudioForConditionalGeneration(config)
    # The real checkpoint has two end tokens.
    model.generation_config.eos_token_id = [tokenizer.pad_token_id, tokenizer.eos_token_id]
    positions = model.model.audio_tower.embed_positions.weight.requires_grad_(False)
    positions.copy_(sinusoids(*positions.shape))
    return model


def prompt(processor: hf.Qwen2AudioProcessor, audio: np.ndarray) -> Batch:
    chat = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": REQUEST}]},
    ]
    text = processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return processor(text=text, audio=audio, sampling_rate=SAMPLE_RATE, return_tensors="pt")


def make(folder: Path) -> None:
    # The encoder masks its padding, so a short window trains the same weights several times faster.
    short = new_processor(seconds=9)
    trained = new_model(short)

    def to_batch(clip: Clip) -> Batch:
        return with_answer(prompt(short, vary_length(clip.audio)), short.tokenizer, clip.text)

    fit(trained, load_clips(), to_batch, epochs=70, rate=3e-3)
    processor = new_processor(seconds=30)
    model = new_model(processor)
    trained.model.audio_tower.embed_positions = model.model.audio_tower.embed_positions
    model.load_state_dict(trained.state_dict())
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def check(folder: Path) -> None:
    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    score(lambda audio: generate_text(model, processor.tokenizer, prompt(processor, audio)))
