"""Marian (opus-mt): a text model with nothing out of the ordinary."""

from harness.families.kinds.text import TextSplit

FAMILY = TextSplit
