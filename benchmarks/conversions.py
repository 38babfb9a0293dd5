"""No false alarm: published models through CTranslate2's and OpenVINO's own converters, and through their clients.

usage: python -m benchmarks.conversions CLIPS SENTENCES [--only NAME ...] [--most N]
"""

import tempfile
from pathlib import Path

from benchmarks.process import EQUIV, measure
from benchmarks.real_weights import parse_arguments, write_sample
from benchmarks.tables import header, print_row
from devkit.converters import to_ctranslate2
from devkit.projects import results_in, write_suite
from harness.report import phrases
from tests.artefacts.optimum import optimum_export

MODELS = ("openai/whisper-tiny", "openai/whisper-base", "google-t5/t5-small")
# Rounding and a client's front end each change a few words, which on a few clips is several points.
WER_INCREASE = 0.5


def conversions(model: str, folder: Path) -> dict[str, dict[str, object]]:
    is_whisper = "whisper" in model
    task = "automatic-speech-recognition-with-past" if is_whisper else "text2text-generation-with-past"
    extra: dict[str, dict[str, object]] = {}
    for precision, quantization in (("fp32", None), ("int8", "int8")):
        flags = ("--weight-format", quantization) if quantization else ()
        for runtime, client, converted in (
            ("ctranslate2", "faster-whisper", to_ctranslate2(model, folder / precision, quantization)),
            ("openvino", "openvino-genai", optimum_export(model, task, *flags, runtime="openvino")),
        ):
            table: dict[str, object] = {runtime: converted, "precision": precision}
            extra[f"{runtime} {precision}"] = table | ({"client": client} if is_whisper else {})
    return extra


def main() -> None:
    arguments = parse_arguments(__doc__)
    print(header("Model", "Pipeline", "Verdict", "Largest error", "Measures", "WER"))
    for model in (model for model in MODELS if any(part in model for part in arguments.only)):
        with tempfile.TemporaryDirectory() as scratch:
            folder, is_whisper = Path(scratch), "whisper" in model
            manifest = arguments.clips if is_whisper else arguments.sentences
            clips = write_sample(manifest, arguments.most, folder / "clips.jsonl")
            extra, prompt = (
                conversions(model, folder),
                {} if is_whisper else {"prompt": "translate English to German: "},
            )
            write_suite(
                folder,
                model=model,
                clips=clips,
                pipelines=list(extra),
                extra=extra,
                max_wer_increase=WER_INCREASE,
                **prompt,
            )
            run = measure([*EQUIV, "--update"], folder, folder / "cache")
            for name, one in results_in(folder).suites["suite"].pipelines.items():
                print_row(
                    model,
                    name,
                    one.verdict,
                    phrases.magnitude(one.error),
                    phrases.measures(one),
                    phrases.percent(one.wer),
                )
            if run.status:
                print(run.output)


if __name__ == "__main__":
    main()
