"""What the speech miniatures share: a vocabulary, varied audio, labels and a score."""

import json
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from scripts.corpus import SAMPLE_RATE, load_clips
from scripts.training import Batch, report


def learn_bpe(special_tokens: list[str], prompts: Sequence[str] = ()) -> dict[str, Any]:
    """Return a tokenizer's `vocab` and `merges`. The special tokens take the first ids."""
    bpe = ByteLevelBPETokenizer()
    texts = [*prompts, *(clip.text for clip in load_clips())]
    bpe.train_from_iterator(texts, 448, min_frequency=1, show_progress=False, special_tokens=special_tokens)
    learned = json.loads(bpe.to_str())["model"]
    return {"vocab": learned["vocab"], "merges": [tuple(pair) for pair in learned["merges"]]}


def vary_length(audio: np.ndarray) -> np.ndarray:
    """Sometimes add a quiet tail, or the model would tell the clips apart by length alone."""
    if random.random() < 0.4:
        return audio
    tail = np.random.normal(scale=1e-3, size=random.randrange(3 * SAMPLE_RATE // 2))
    return np.concatenate([audio, tail], dtype=np.float32)


def with_answer(prompt: Batch, tokenizer: PreTrainedTokenizerBase, text: str) -> Batch:
    """Append the answer to a speech LLM's prompt. Only the answer counts in the loss."""
    answer = tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids
    ids = torch.cat([prompt["input_ids"], answer], dim=1)
    labels = torch.cat([torch.full_like(prompt["input_ids"], -100), answer], dim=1)
    return {**prompt, "input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def generate_text(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, inputs: Batch) -> str:
    start = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    ids = model.generate(**inputs, max_length=start + 80)
    return tokenizer.decode(ids[0, start:], skip_special_tokens=True)


@torch.no_grad()
def score(transcribe: Callable[[np.ndarray], str]) -> None:
    clips = load_clips()
    report("reloaded", [clip.text for clip in clips], [transcribe(clip.audio) for clip in clips])
