"""mBART and mBART-50: BART's layers, with a code for each language."""

from harness.families.kinds.text import TextSplit

FAMILY = TextSplit
