"""The names that manifests give their columns."""

import re
from functools import lru_cache

# Where a row has several names of one column, the first here wins.
FILE = (
    "audio_filepath", "audio_file_path", "file_name", "audio_path", "audio_file", "audio_filename",
    "wav_filename", "wav_path", "filepath", "file_path", "path", "filename", "file", "audio", "wav",
    "feed", "npz",
)  # fmt: skip
TEXT = (
    "text", "sentence", "transcription", "transcript", "reference_text", "reference", "normalized_text",
    "raw_transcription", "raw_text", "txt", "wrd", "target_text",
)  # fmt: skip
SOURCE_TEXT = ("source_text",)
TARGET_TEXT = ("target_text", "reference_text", "reference", "target", "translation", "text")
ID = ("id", "utt_id", "utterance_id")
LANGUAGE = ("language", "lang", "locale")
TARGET_LANGUAGE = ("target_language", "target_lang", "tgt_lang", *LANGUAGE)
SOURCE_LANGUAGE = ("source_language", "source_lang", "src_lang")
# NeMo's `target_lang` is that of the text, which may be a translation.
SPOKEN_LANGUAGE = (*LANGUAGE, *SOURCE_LANGUAGE)
OFFSET = ("offset", "start", "start_time")
DURATION = ("duration",)
END = ("end", "end_time")
TIMING = OFFSET + DURATION + END

INPUT = frozenset(FILE + SOURCE_TEXT)
KNOWN = INPUT.union(TEXT, TARGET_TEXT, ID, TARGET_LANGUAGE, SOURCE_LANGUAGE, TIMING)

_LONGEST_NAME = 200
_BY_LETTERS = {name.replace("_", ""): name for name in sorted(KNOWN)}


@lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    """`File Name`, `file-name` and `fileName` are all `file_name`; `Duration (s)` is `duration`."""
    bare = re.sub(r"[(\[](s|secs?|seconds)[)\]]", "", header[:_LONGEST_NAME].casefold())
    name = re.sub(r"\W+", "_", bare).strip("_")
    return name if name in KNOWN else _BY_LETTERS.get(name.replace("_", ""), name)
