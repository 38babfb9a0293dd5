"""Train models/whisper-tiny-lora on the repository's clips."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from devkit.projects import MODELS
from scripts.corpus import SAMPLE_RATE, Clip, load_clips
from scripts.training import Batch, fit, make_repeatable, report

BASE = "openai/whisper-tiny"
FOLDER = MODELS / "whisper-tiny-lora"
# With alpha equal to r, a merge that forgets the scale would be right by accident.
LORA = LoraConfig(r=4, lora_alpha=8, target_modules=r".*decoder.*\.(q_proj|v_proj)")


@torch.no_grad()
def encode(model: WhisperForConditionalGeneration, processor: WhisperProcessor, clip: Clip) -> Batch:
    """The encoder is frozen, so it runs once for each clip."""
    features = processor(clip.audio, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    processor.tokenizer.set_prefix_tokens(language=clip.language, task="transcribe")
    ids = processor.tokenizer(f" {clip.text}", return_tensors="pt").input_ids
    labels = ids[:, 1:].clone()
    labels[:, : len(processor.tokenizer.prefix_tokens) - 1] = -100
    return {
        "encoder_outputs": model.get_encoder()(features),
        "decoder_input_ids": ids[:, :-1],
        "labels": labels,
    }


def main() -> None:
    make_repeatable()
    processor = WhisperProcessor.from_pretrained(BASE)
    base = WhisperForConditionalGeneration.from_pretrained(BASE)
    clips = load_clips()
    batches = [encode(base, processor, clip) for clip in clips]

    def score(title: str, model: WhisperForConditionalGeneration | PeftModel) -> None:
        outputs = [
            model.generate(encoder_outputs=batch["encoder_outputs"], language=clip.language, task="transcribe")
            for clip, batch in zip(clips, batches, strict=True)
        ]
        texts = [processor.decode(ids[0], skip_special_tokens=True).strip() for ids in outputs]
        report(title, [clip.text for clip in clips], texts)

    score("before", base)
    adapted = get_peft_model(base, LORA)
    # Stop early: the gate needs some word errors to count, and other speech must still work.
    fit(adapted, batches, dict, epochs=3, rate=1e-3)
    score("after", adapted)
    adapted.save_pretrained(FOLDER)
    (FOLDER / "README.md").unlink()


if __name__ == "__main__":
    main()
