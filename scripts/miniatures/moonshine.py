"""Moonshine: an encoder-decoder on raw audio."""

from pathlib import Path

import numpy as np
import transformers as hf

from scripts.corpus import SAMPLE_RATE, Clip, load_clips
from scripts.miniatures.speech import generate_text, learn_bpe, score, vary_length
from scripts.training import Batch, fit


def new_processor() -> hf.Wav2Vec2Processor:
    unknown, start, end = special_tokens = ["<unk>", "<s>", "</s>"]
    tokenizer = hf.GPT2Tokenizer(
        **learn_bpe(special_tokens), unk_token=unknown, bos_token=start, eos_token=end, pad_token=end
    )
    extractor = hf.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    return hf.Wav2Vec2Processor(extractor, tokenizer)


def new_model(vocab_size: int) -> hf.MoonshineForConditionalGeneration:
    config = hf.MoonshineConfig(
        vocab_size=vocab_size,
        # As in moonshine-tiny, the head size (here 12) is padded to a multiple of 8 and only partly rotated.
        hidden_size=48,
        pad_head_dim_to_multiple_of=8,
        intermediate_size=96,
        encoder_num_hidden_layers=2,
        decoder_num_hidden_layers=2,
        encoder_num_attention_heads=4,
        decoder_num_attention_heads=4,
        max_position_embeddings=194,
        initializer_range=0.1,
        decoder_start_token_id=1,
        eos_token_id=2,
        pad_token_id=2,
    )
    model = hf.MoonshineForConditionalGeneration(config)
    model.generation_config.max_length = config.max_position_embeddings
    return model


def features(processor: hf.Wav2Vec2Processor, audio: np.ndarray) -> Batch:
    return processor(audio=audio, sampling_rate=SAMPLE_RATE, return_tensors="pt")


def make(folder: Path) -> None:
    processor = new_processor()
    tokenizer = processor.tokenizer
    model = new_model(len(tokenizer))

    def to_batch(clip: Clip) -> Batch:
        labels = tokenizer(clip.text + tokenizer.eos_token, return_tensors="pt").input_ids
        return {**features(processor, vary_length(clip.audio)), "labels": labels}

    fit(model, load_clips(), to_batch, epochs=100, rate=2e-3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def check(folder: Path) -> None:
    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    score(lambda audio: generate_text(model, processor.tokenizer, features(processor, audio)))
