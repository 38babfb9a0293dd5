"""M2M100 and NLLB: text models whose target language is forced after the start token."""

from harness.families.kinds.text import TextSplit

FAMILY = TextSplit
