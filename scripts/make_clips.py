"""Make the audio in clips/ and its manifest.

Needs the Debian packages pocketsphinx-testdata, espeak-ng and sox.
"""

import json
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from devkit.projects import CLIPS
from scripts.corpus import MANIFEST, SAMPLE_RATE

TESTDATA = Path("/usr/share/pocketsphinx/test/data")
TRANSCRIPTS = ["librivox/transcription", "cards/cards.transcription"]
# The other clips already hold these two's words and lengths.
SKIPPED = {"003", "004"}
SYNTHETIC = [
    ("pt", "o menino comprou pão e café na padaria"),
    ("pt", "amanhã não vai chover na cidade"),
    ("uk", "сьогодні у місті гарна погода"),
    ("uk", "ми читаємо нову книгу про море"),
]


def recordings() -> Iterator[tuple[str, str, bytes]]:
    """Yield the language, transcript and WAV bytes of each clip."""
    for transcript in (TESTDATA / name for name in TRANSCRIPTS):
        for text, stem in re.findall(r"<s>(.*)</s> \((.*)\)", transcript.read_text()):
            if stem not in SKIPPED:
                yield "en", text.strip(), transcript.with_name(f"{stem}.wav").read_bytes()
    for language, text in SYNTHETIC:
        yield (
            language,
            text,
            subprocess.check_output(["espeak-ng", "-v", language, "-s140", "--stdout", text]),
        )


def write_flac(wav: bytes, path: Path) -> None:
    # Dither is random; without it the same input gives the same file.
    sox = ["sox", "-V1", "--no-dither", "--guard", "-t", "wav", "-"]
    subprocess.run([*sox, "-r", str(SAMPLE_RATE), "-c", "1", "-b", "16", path], input=wav, check=True)


def main() -> None:
    counts: Counter[str] = Counter()
    with MANIFEST.open("w", encoding="utf-8") as manifest:
        for language, text, wav in recordings():
            counts[language] += 1
            name = f"{language}_{counts[language]}"
            row = {"id": name, "audio_filepath": f"{name}.flac", "text": text, "language": language}
            write_flac(wav, CLIPS / row["audio_filepath"])
            print(json.dumps(row, ensure_ascii=False), file=manifest)


if __name__ == "__main__":
    main()
