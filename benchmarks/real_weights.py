"""No false alarm: published models through every pipeline, on default settings.

usage: python -m benchmarks.real_weights CLIPS SENTENCES [--only NAME ...] [--most N]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.process import EQUIV, measure
from benchmarks.tables import header, print_row
from devkit.projects import MODELS, read_rows, results_in, write_rows, write_suite

ADAPTER = MODELS / "whisper-tiny-lora"
ARTICLES = (
    "The town council voted on Tuesday to reopen the footbridge over the river, eleven months after a flood carried "
    "away its middle span. Engineers told the meeting that the new steel deck sits a metre higher than the old one. "
    "The work cost a third more than planned, mostly because the piers had to be rebuilt. Shopkeepers on the east "
    "bank, who say that their takings fell by half, want the opening moved up to the first week of the holidays. "
    "The mayor said that a date would be set once the last load test is done.",
    "Beekeepers in the northern valleys lost nearly a fifth of their hives last winter, a survey has found. A warm "
    "January led colonies to raise young too early, and a late frost then left them short of food. Mites made the "
    "losses worse in apiaries that had not been treated in autumn. The growers' association warned that orchards "
    "may have to hire hives from the south this spring, which would raise the price of apples and cherries.",
)


def suites(clips: Path, sentences: Path, articles: Path) -> dict[str, dict[str, object]]:
    translation = {"clips": sentences, "prompt": "translate English to German: "}
    return {
        "whisper-tiny + LoRA": {"model": "openai/whisper-tiny", "adapter": ADAPTER, "clips": clips},
        "whisper-tiny, 3 beams": {"model": "openai/whisper-tiny", "clips": clips, "generate": {"num_beams": 3}},
        "whisper-base": {"model": "openai/whisper-base", "clips": clips},
        "whisper-small": {"model": "openai/whisper-small", "clips": clips},
        "wav2vec2-base-960h": {"model": "facebook/wav2vec2-base-960h", "clips": clips},
        **{
            f"{model.partition('/')[2]}, {beams} beams": {
                "model": model,
                "generate": {"num_beams": beams},
                **translation,
            }
            for model in ("google-t5/t5-small", "google/flan-t5-small")
            for beams in (1, 4)
        },
        "bart-large-cnn": {"model": "facebook/bart-large-cnn", "clips": articles},
    }


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("clips", type=Path, help="a JSONL manifest of speech")
    parser.add_argument("sentences", type=Path, help="a JSONL manifest of English source_text")
    parser.add_argument("--only", nargs="+", default=[""], help="run the suites whose names hold one of these")
    parser.add_argument("--most", type=int, help="take so many rows of each manifest, evenly spread")
    return parser.parse_args()


def write_sample(manifest: Path, most: int | None, file: Path) -> Path:
    rows = read_rows(manifest)
    most = most or len(rows)
    return write_rows(file, rows[:: max(len(rows) // most, 1)][:most])


def main() -> None:
    arguments = parse_arguments(__doc__)
    print(header("Model", "Cases", "Verdict", "Largest error", "Least headroom", "Seconds"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        clips = write_sample(arguments.clips, arguments.most, folder / "clips.jsonl")
        sentences = write_sample(arguments.sentences, arguments.most, folder / "sentences.jsonl")
        articles = write_rows(folder / "articles.jsonl", [{"source_text": text} for text in ARTICLES])
        for name, table in suites(clips, sentences, articles).items():
            if not any(part in name for part in arguments.only):
                continue
            write_suite(folder / name, **table)
            run = measure([*EQUIV, "--update"], folder / name, folder / "cache")
            suite = results_in(folder / name).suites["suite"]
            error = max((pipeline.error or 0 for pipeline in suite.pipelines.values()), default=0)
            headroom = min((p.headroom for p in suite.pipelines.values() if p.headroom), default=0)
            cases = sum(not case.probe for case in suite.cases.values())
            print_row(name, cases, suite.verdict, f"{error:.1e}", f"{headroom:.2f}x", f"{run.seconds:.0f}")
            if run.status:
                print(run.output)


if __name__ == "__main__":
    main()
