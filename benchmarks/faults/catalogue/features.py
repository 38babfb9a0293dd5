"""Faults between the audio file and the model's input."""

import shutil

import numpy as np

from benchmarks.faults import edits
from benchmarks.faults.boards import install_app
from benchmarks.faults.classifier import FRAME, classifier_and_copy
from benchmarks.faults.subjects import CLASSIFIER, CTC, GRANITE, MARIAN, MOONSHINE, QWEN, RECORDER, WHISPER
from benchmarks.faults.trial import Bench, Kind
from devkit.projects import edited_json

fault = Kind("features")
loading_fault = Kind("audio loading")


@fault(CLASSIFIER, "graph", says="'windowed'")
def symmetric_hann_window(bench: Bench) -> None:
    edits.change_weights(classifier_and_copy(bench), "window", lambda _: np.hanning(FRAME))


@fault(WHISPER, "features", says="padding_value")
def padding_not_silent(bench: Bench) -> None:
    with edited_json(bench.merged / "preprocessor_config.json") as config:
        config["padding_value"] = 0.01


@fault(GRANITE, "features", says="win_length")
def window_as_long_as_the_fft(bench: Bench) -> None:
    with edited_json(bench.onnx / "processor_config.json") as config:
        config["audio_processor"]["win_length"] = config["audio_processor"]["melspec_kwargs"]["win_length"] = 512


@fault(QWEN, "features", says="dither")
def dither(bench: Bench) -> None:
    edits.set_extractor(bench.onnx, dither=1e-4)


@fault(CTC, "features", says="do_normalize")
def waveform_not_normalised(bench: Bench) -> None:
    edits.set_extractor(bench.onnx, do_normalize=False)


@fault(MOONSHINE, "features")
def other_sample_rate(bench: Bench) -> None:
    edits.set_extractor(bench.onnx, sampling_rate=8000)


@fault(MARIAN, "features")
def source_split_by_the_target_model(bench: Bench) -> None:
    shutil.copyfile(bench.onnx / "target.spm", bench.onnx / "source.spm")


@loading_fault(RECORDER, "text")
def runtime_reads_stereo_as_mono(bench: Bench) -> None:
    edits.replace_text(install_app(bench), "channels.mean(axis=1)", "channels.ravel()")


@loading_fault(RECORDER, "text")
def runtime_takes_44100_for_48000(bench: Bench) -> None:
    edits.replace_text(install_app(bench), "rate, 16000", "48000, 16000")
