"""Compares a candidate's tokenizer and token tables with the reference's, whole and by effect."""

from harness.families.kinds.family import Family
from harness.pipelines.soundness import names

# Bytes that only make letters together, double letters, and spaces that clean-up rules remove.
_SAMPLES = ("日本語 שלום عربي ї não", "HELLO  BOOKKEEPER", "Well , it 's 3.5 % ; do n't stop .")


def vocabulary_difference(own: Family, reference: Family) -> str | None:
    truth = {number: token for token, number in reference.tokenizer.get_vocab().items()}
    added = set(reference.tokenizer.added_tokens_decoder)
    tables = dict(own.own.vocabularies)
    if own.own.tokenizer:
        tables["the tokenizer"] = {number: token for token, number in own.tokenizer.get_vocab().items()}
    for label, table in tables.items():
        wrong = [
            f"id {number} is {table.get(number)!r}, not {token!r}"
            for number, token in sorted(truth.items())
            # Runtimes list added tokens elsewhere, or not at all.
            if table.get(number, token if number in added else None) != token
        ]
        if wrong:
            return f"{label} differs from the reference's vocabulary in {len(wrong)} entries\n{names(wrong)}"
    if not own.own.tokenizer:
        return None
    sequences = [reference.tokenizer(text=text, add_special_tokens=False)["input_ids"] for text in _SAMPLES]
    for ids in [*sequences, *([number] for number in reference.tokenizer.all_special_ids)]:
        if (theirs := own.text(ids)) != (ours := reference.text(ids)):
            return f"the tokenizer turns the same ids into other text\n{theirs!r}, not {ours!r}"
    return None
