"""Our loop against transformers' `generate()`, on small random models whose choices are close."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import BartConfig, BartForConditionalGeneration, GenerationConfig

from harness.decoding.rules import Rules, Search, unsupported_settings
from harness.decoding.strategies import Autoregressive

VOCABULARY = 14
CHOICES = {
    "num_beams": [1, 2, 3, 4],
    "length_penalty": [1.0, 0.0, 2.0, -1.0],
    "early_stopping": [False, True, "never"],
    "eos_token_id": [2, [2, 5]],
    "repetition_penalty": [None, 1.5],
    "encoder_repetition_penalty": [None, 1.5],
    "no_repeat_ngram_size": [None, 2],
    "encoder_no_repeat_ngram_size": [None, 2],
    "bad_words_ids": [None, [[4], [6, 7]]],
    "min_length": [None, 5],
    "min_new_tokens": [None, None, 2],
    "forced_bos_token_id": [None, 3],
    "forced_eos_token_id": [None, 2],
    "suppress_tokens": [None, [8, 9]],
    "begin_suppress_tokens": [None, [2, 10]],
    "sequence_bias": [None, [[[7], 1.0], [[3, 4], -2.0]]],
    "exponential_decay_length_penalty": [None, None, (4, 1.3)],
    "renormalize_logits": [None, True],
}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = BartConfig(vocab_size=VOCABULARY, d_model=16, init_std=0.4, tie_word_embeddings=False, **layers)
    model = BartForConditionalGeneration(config).eval().requires_grad_(False)
    model.generation_config = GenerationConfig(decoder_start_token_id=0, pad_token_id=1)
    return model


class Forced:
    def __init__(self, model, source):
        self.model, self.source = model, source

    def logits(self, prompt, path):
        ids = torch.tensor([prompt + path[:-1]])
        return self.model(self.source, decoder_input_ids=ids, use_cache=False).logits[:, len(prompt) - 1 :].numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(80))
def test_the_loop_gives_the_tokens_of_generate(model, seed):
    draw = random.Random(seed)
    chosen = {name: value for name, values in CHOICES.items() if (value := draw.choice(values)) is not None}
    source, limit = torch.tensor([[draw.randrange(3, VOCABULARY) for _ in range(5)]]), draw.randint(1, 12)
    expected = model.generate(source, max_new_tokens=limit, **chosen)[0, 1:].tolist()

    search = Search(Rules(**chosen), [0], limit, source.numpy())
    decoding = Autoregressive(search.rules, lambda *_: search, [], None, [])
    assert decoding.decode(Forced(model, source), {}, [0]).path == expected


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(3, 99), min_size=1, unique=True), st.randoms(use_true_random=False))
def test_rules_are_equal_by_effect_and_not_by_spelling(banned, draw):
    effect = Rules(eos_token_id=2, suppress_tokens=banned).effect(100, 1)
    shuffled = draw.sample(banned, len(banned))

    assert Rules(eos_token_id=[2], suppress_tokens=shuffled * 2, length_penalty=3).effect(100, 1) == effect
    assert Rules(eos_token_id=2, bad_words_ids=[[token] for token in shuffled]).effect(100, 1) == effect
    assert Rules(eos_token_id=2, suppress_tokens=shuffled[1:]).effect(100, 1) != effect


def test_a_path_is_followed_only_if_it_also_ends_in_the_same_place():
    logits = np.eye(VOCABULARY, dtype=np.float32)[[4, 5, 2]]

    assert Search(Rules(eos_token_id=2), [0], 9, None).follows([4, 5, 2], logits)
    assert not Search(Rules(eos_token_id=[2, 5]), [0], 9, None).follows([4, 5, 2], logits)
    assert not Search(Rules(eos_token_id=2, suppress_tokens=[5]), [0], 9, None).follows([4, 5, 2], logits)


def test_settings_that_the_loop_lacks_are_named():
    assert unsupported_settings(GenerationConfig(num_beams=2, guidance_scale=1)) == []
    assert unsupported_settings(GenerationConfig(guidance_scale=2, max_time=1)) == ["guidance_scale", "max_time"]
