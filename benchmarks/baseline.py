"""What the speed benchmark measures the gate against: the same check as a plain script, for Whisper with an adapter.

usage: python benchmarks/baseline.py MODEL ADAPTER ONNX_FOLDER MANIFEST

It transcribes every clip with generate(), the merged model, a torch loop and ONNX Runtime, one after another on all
cores, and compares the transcripts. It uses nothing of the harness, and has no cache, probes or report.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import soundfile
import torch
from peft import PeftModel
from transformers import GenerationConfig, WhisperForConditionalGeneration, WhisperProcessor

Decoder = Callable[[list[int]], np.ndarray]
"""Takes the tokens that it has not seen yet, and gives the logits of the next one."""
Transcriber = Callable[[torch.Tensor, str], list[int]]
"""Takes a clip's features and language, and gives its tokens."""


class TorchDecoder:
    def __init__(self, model: WhisperForConditionalGeneration, features: torch.Tensor) -> None:
        self._model, self._cache = model, None
        self._encoded = model.get_encoder()(features)

    def __call__(self, tokens: list[int]) -> np.ndarray:
        output = self._model(
            encoder_outputs=self._encoded, decoder_input_ids=torch.tensor([tokens]), cache=self._cache, use_cache=True
        )
        self._cache = output.cache
        return output.logits[0, -1].numpy()


class OnnxDecoder:
    def __init__(self, sessions: dict[str, onnxruntime.InferenceSession], features: torch.Tensor) -> None:
        self._sessions, self._graph = sessions, "decoder_model"
        [encoded] = sessions["encoder_model"].run(["last_hidden_state"], {"input_features": features.numpy()})
        self._tensors = {"encoder_hidden_states": encoded}

    def __call__(self, tokens: list[int]) -> np.ndarray:
        session = self._sessions[self._graph]
        self._tensors["input_ids"] = np.array([tokens], dtype=np.int64)
        values = session.run(None, {entry.name: self._tensors[entry.name] for entry in session.get_inputs()})
        for entry, value in zip(session.get_outputs(), values, strict=True):
            self._tensors[entry.name.replace("present.", "past_key_values.")] = value
        self._graph = "decoder_with_past_model"
        return self._tensors["logits"][0, -1]


def stock_generate(model: Any, features: torch.Tensor, language: str) -> list[int]:
    [tokens] = model.generate(input_features=features, task="transcribe", language=language).tolist()
    return tokens


def greedy_search(
    start: Callable[[torch.Tensor], Decoder], config: GenerationConfig, features: torch.Tensor, language: str
) -> list[int]:
    decoder = start(features)
    sequence = [
        config.decoder_start_token_id,
        config.lang_to_id[f"<|{language}|>"],
        config.task_to_id["transcribe"],
        config.no_timestamps_token_id,
    ]
    seen, banned = 0, config.suppress_tokens + config.begin_suppress_tokens
    while sequence[-1] != config.eos_token_id and len(sequence) < config.max_length:
        scores = decoder(sequence[seen:])
        scores[banned] = float("-inf")
        seen, banned = len(sequence), config.suppress_tokens
        sequence.append(int(np.argmax(scores)))
    return sequence


def pipelines(model: str, adapter: str, onnx_folder: Path) -> Iterator[tuple[str, Transcriber]]:
    """Each must be used before the next is taken, since merging changes the model in place."""
    adapted = PeftModel.from_pretrained(WhisperForConditionalGeneration.from_pretrained(model), adapter)
    yield "native", partial(stock_generate, adapted)
    merged = adapted.merge_and_unload()
    yield "merged", partial(stock_generate, merged)
    yield "manual", partial(greedy_search, partial(TorchDecoder, merged), merged.generation_config)
    graphs = ("encoder_model", "decoder_model", "decoder_with_past_model")
    sessions = {name: onnxruntime.InferenceSession(onnx_folder / f"{name}.onnx") for name in graphs}
    yield "onnx", partial(greedy_search, partial(OnnxDecoder, sessions), merged.generation_config)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("adapter")
    parser.add_argument("onnx_folder", type=Path)
    parser.add_argument("manifest", type=Path)
    arguments = parser.parse_args()
    processor = WhisperProcessor.from_pretrained(arguments.model)
    with arguments.manifest.open(encoding="utf-8") as lines:
        clips = list(map(json.loads, lines))

    native: dict[int, str] = {}
    differences = 0
    for name, transcribe in pipelines(arguments.model, arguments.adapter, arguments.onnx_folder):
        for number, clip in enumerate(clips):
            samples, rate = soundfile.read(arguments.manifest.parent / clip["audio_filepath"], dtype="float32")
            features = processor.feature_extractor(samples, sampling_rate=rate, return_tensors="pt")["input_features"]
            text = processor.tokenizer.decode(transcribe(features, clip["language"]), skip_special_tokens=True)
            if text != native.setdefault(number, text):
                differences += 1
                print(f"{name} differs on {clip['audio_filepath']}: {text!r}, not {native[number]!r}")
    print(f"{differences} transcripts differ from native's, on {len(clips)} clips.")
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
