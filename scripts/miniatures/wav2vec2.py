"""wav2vec2 with a CTC head over characters, shaped like wav2vec2-base."""

import json
from pathlib import Path

import numpy as np
import transformers as hf

from scripts.corpus import SAMPLE_RATE, Clip, load_clips
from scripts.miniatures.speech import score
from scripts.training import Batch, fit


def new_processor(clips: list[Clip], folder: Path) -> hf.Wav2Vec2Processor:
    letters = sorted({letter for clip in clips for letter in clip.text} - {" "})
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *letters]
    folder.mkdir(parents=True, exist_ok=True)
    vocab = folder / "vocab.json"
    vocab.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), hf.Wav2Vec2CTCTokenizer(str(vocab)))


def new_model(vocab_size: int) -> hf.Wav2Vec2ForCTC:
    # The kernels and strides are the defaults, which are wav2vec2-base's.
    config = hf.Wav2Vec2Config(
        vocab_size=vocab_size,
        conv_dim=(16, 16, 32, 32, 32, 48, 48),
        feat_extract_norm="group",
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_conv_pos_embeddings=32,
        num_conv_pos_embedding_groups=4,
        initializer_range=0.1,
        ctc_loss_reduction="mean",
    )
    return hf.Wav2Vec2ForCTC(config)


def make(folder: Path) -> None:
    clips = load_clips()
    processor = new_processor(clips, folder)
    model = new_model(len(processor.tokenizer))

    def to_batch(clip: Clip) -> Batch:
        return processor(audio=clip.audio, text=clip.text, sampling_rate=SAMPLE_RATE, return_tensors="pt")

    fit(model, clips, to_batch, epochs=70, rate=3e-3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def check(folder: Path) -> None:
    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForCTC.from_pretrained(folder)

    def transcribe(audio: np.ndarray) -> str:
        logits = model(**processor(audio=audio, sampling_rate=SAMPLE_RATE, return_tensors="pt")).logits
        return processor.decode(logits[0].argmax(-1))

    score(transcribe)
