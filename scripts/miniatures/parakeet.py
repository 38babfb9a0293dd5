"""Parakeet's FastConformer under each of its three heads, with files shaped as the published ones."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers as hf
from tokenizers import SentencePieceBPETokenizer, Tokenizer

from scripts.corpus import SAMPLE_RATE, Clip, load_clips
from scripts.miniatures.speech import score, vary_length
from scripts.training import Batch, fit

ENCODER = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "subsampling_conv_channels": 8,
    "scale_input": False,
    "initializer_range": 0.15,
}


@dataclass(frozen=True)
class Recipe:
    head: Literal["CTC", "RNNT", "TDT"]
    mel_bins: int
    epochs: int

    def _processor(self, clips: list[Clip]) -> hf.ParakeetProcessor:
        # The blank is the last token. Under CTC it is also the padding.
        first, blank = (["<unk>"], "<pad>") if self.head == "CTC" else (["<unk>", "<pad>"], "<blank>")
        bpe = SentencePieceBPETokenizer()
        bpe.train_from_iterator([clip.text for clip in clips], 160, 1, special_tokens=first, show_progress=False)
        bpe.add_special_tokens([blank])
        tokenizer = hf.ParakeetTokenizer(
            tokenizer_object=Tokenizer.from_str(bpe.to_str()), unk_token="<unk>", pad_token="<pad>"
        )
        extractor = hf.ParakeetFeatureExtractor(feature_size=self.mel_bins)
        return hf.ParakeetProcessor(extractor, tokenizer, decoder_type=self.head.lower())

    def _model(self, tokenizer: hf.ParakeetTokenizer) -> hf.PreTrainedModel:
        size = len(tokenizer)
        sizes: dict[str, Any] = {"vocab_size": size, "pad_token_id": tokenizer.pad_token_id}
        if self.head != "CTC":
            sizes |= {"blank_token_id": size - 1, "decoder_hidden_size": 40}
        config = getattr(hf, f"Parakeet{self.head}Config")(
            encoder_config=ENCODER | {"num_mel_bins": self.mel_bins}, **sizes
        )
        model = getattr(hf, f"ParakeetFor{self.head}")(config)
        if self.head != "CTC":
            durations = [size + number for number, _ in enumerate(getattr(config, "durations", ()))]
            model.generation_config.update(decoder_start_token_id=size - 1, suppress_tokens=durations or None)
        for layer in model.encoder.layers:
            # Training leaves these alone, and at their defaults an export could lose them unnoticed.
            layer.conv.norm.running_mean.normal_(std=0.1)
            layer.conv.norm.running_var.uniform_(0.5, 1.5)
        return model

    def make(self, folder: Path) -> None:
        clips = load_clips()
        processor = self._processor(clips)
        model = self._model(processor.tokenizer)

        if self.head == "RNNT":
            # From scratch it recites one sentence whatever it hears, so it starts from the TDT, which is made first.
            weights = hf.AutoModelForTDT.from_pretrained(folder.with_name("parakeet-tdt-mini")).state_dict()
            model.load_state_dict(
                {name: weights[name][: len(own)] if own.ndim else own for name, own in model.state_dict().items()}
            )

        def to_batch(clip: Clip) -> Batch:
            # A client cuts the frames at other samples than transformers does.
            audio = vary_length(clip.audio[random.randrange(320) :])
            batch = dict(processor(audio=audio, text=clip.text, sampling_rate=SAMPLE_RATE))
            del batch["decoder_input_ids"]
            if self.head != "CTC":
                start = torch.tensor([[model.config.blank_token_id]])
                batch["decoder_input_ids"] = torch.cat([start, batch["labels"]], dim=1)
            return batch

        fit(model, clips, to_batch, epochs=self.epochs, rate=5e-3 if self.head == "TDT" else 2e-3)
        model.save_pretrained(folder)
        processor.save_pretrained(folder)

    def check(self, folder: Path) -> None:
        processor = hf.AutoProcessor.from_pretrained(folder)
        model = getattr(hf, f"AutoModelFor{self.head}").from_pretrained(folder)

        def transcribe(audio: np.ndarray) -> str:
            output = model.generate(**processor(audio=audio, sampling_rate=SAMPLE_RATE), return_dict_in_generate=True)
            return processor.decode(output.sequences[0], skip_special_tokens=True)

        score(transcribe)


CTC, RNNT, TDT = Recipe("CTC", 80, 200), Recipe("RNNT", 128, 80), Recipe("TDT", 128, 80)
