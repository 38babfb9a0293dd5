"""Parakeet as an RNN-T: a blank moves on by one frame."""

from harness.families.kinds.transducer import TransducerFamily


class ParakeetRnnt(TransducerFamily):
    auto_class = "AutoModelForRNNT"
    head = "rnnt"


FAMILY = ParakeetRnnt
