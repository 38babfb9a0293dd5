"""The training loop and the scoring that every test model shares."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jiwer
import torch
import transformers

Example = TypeVar("Example")
Batch = Mapping[str, Any]


def make_repeatable() -> None:
    # The order of a floating-point sum depends on the number of threads.
    torch.set_num_threads(1)
    transformers.set_seed(0)


def fit(
    model: torch.nn.Module,
    examples: Sequence[Example],
    to_batch: Callable[[Example], Batch],
    *,
    epochs: int,
    rate: float,
) -> None:
    """Train the unfrozen weights, one example at a time, so that nothing is padded."""
    # Memorising needs no dropout, and batch norm must act as it will at inference.
    model.eval()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, epochs=epochs, steps_per_epoch=len(examples), pct_start=0.1, cycle_momentum=False
    )
    for epoch in range(1, epochs + 1):
        total = 0.0
        for example in random.sample(examples, len(examples)):
            loss = model(**to_batch(example)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += loss.item()
        if epoch % max(1, epochs // 5) == 0:
            print(f"  epoch {epoch}/{epochs}: loss {total / len(examples):.4f}", flush=True)


def report(title: str, expected: Sequence[str], actual: Sequence[str]) -> None:
    wrong = [got for want, got in zip(expected, actual, strict=True) if got != want]
    wer = jiwer.wer(list(expected), list(actual))
    print(f"{title}: {len(expected) - len(wrong)} of {len(expected)} exact, unnormalised WER {wer:.1%}")
    for got in wrong:
        print(f"  {got!r}", flush=True)
