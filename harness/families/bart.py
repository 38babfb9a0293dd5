"""BART: a text model with nothing out of the ordinary."""

from harness.families.kinds.encoder_decoder import TextFamily

FAMILY = TextFamily
