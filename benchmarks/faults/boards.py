"""Back ends and runtimes of the user's own, some of which remember too much."""

import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.faults.trial import Bench
from harness.arrays import Tensors
from harness.graphs.onnx_files import OrtGraph, read_signature
from harness.specs import CPU


class Board(OrtGraph):
    def __init__(self, file: str) -> None:
        super().__init__(read_signature(Path(file)), [CPU], threads=1)
        self._kept: Tensors = {}


class KeepsAudio(Board):
    """Made for streaming: the start of each input is mixed with the end of the last one."""

    def run(self, feed: Tensors) -> Tensors:
        audio = feed["input_values"].copy()
        audio[:, :320] += self._kept.get("tail", 0)
        self._kept = {"tail": audio[0, -320:]}
        return super().run(feed | {"input_values": audio})


class KeepsCache(Board):
    """Clearing its cache leaves the oldest entry."""

    def run(self, feed: Tensors) -> Tensors:
        past = [name for name in feed if ".decoder." in name]
        if feed[past[0]].shape[2]:
            self._kept = {name: feed[name][:1, :, :1] for name in past}
            return super().run(feed)
        rows = len(feed[past[0]])
        return super().run(feed | {name: np.repeat(kept, rows, axis=0) for name, kept in self._kept.items()})


def put_on_board(bench: Bench, role: str, board: type[Board]) -> None:
    module, file = bench.folder.name.replace("-", "_"), bench.onnx / f"{role}.onnx"
    source = f"import {__name__} as boards\nopen_graph = lambda: boards.{board.__name__}({str(file)!r})\n"
    (bench.folder.parent / f"{module}.py").write_text(source, encoding="utf-8")
    bench.keys["graphs"] = {role: f"{module}:open_graph"}


def install_app(bench: Bench) -> Path:
    script = shutil.copyfile(Path(__file__).with_name("app.py"), bench.folder / "app.py")
    bench.keys["command"] = [sys.executable, str(script), str(bench.pristine / "onnx"), "{file}"]
    return script
