"""How logits become tokens: a strategy for each kind of decoding, over any runtime."""
