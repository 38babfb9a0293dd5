"""What is fetched for a hub id, by the hub's real client from a hub on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from devkit.projects import MODELS, write_clips, write_suite
from harness.errors import CannotCheckError
from harness.execution.cache import Cache
from harness.families import open_family
from harness.graphs.onnx_files import read_signature
from harness.specs import Settings
from harness.suite import sources
from harness.suite.config import load_config
from harness.suite.plan import Planner, outline
from harness.suite.sources import Named
from harness.weights.adapters import has_adapter
from harness.weights.loading import load_model, load_weights

COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """Serves the repository `me/model`, from a folder for each commit."""

    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        if path.startswith("/me/model/resolve/"):
            commit, name = path.removeprefix("/me/model/resolve/").split("/", 1)
            body = (folder / commit / name).read_bytes()
            self.server.fetched.add(name)
        elif path.startswith("/api/models/me/model/tree/"):
            commit = path.split("/")[-1]
            files = {file.relative_to(folder / commit).as_posix(): file for file in (folder / commit).rglob("*.*")}
            rows = [
                {"type": "file", "path": name, "size": one.stat().st_size, "oid": name} for name, one in files.items()
            ]
            body = json.dumps(rows).encode()
        else:
            revision = path.partition("/revision/")[2] or "main"
            commit = COMMITS.get(revision, revision)
            body = json.dumps({"id": "me/model", "sha": commit}).encode()
        self.send_response(200 if (folder / commit).is_dir() else 404)
        for key, value in {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.fetched = tmp_path / "served", set()
    server.main, server.proposed = (server.folder / commit for commit in COMMITS.values())
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address),
    )
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def write(folder, *names, **tables):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(
            json.dumps(tables.get(name.rpartition(".json")[0].rpartition(".")[2], {"name": name}))
        )


def plan(folder, **table):
    write_suite(folder, **table)
    config = load_config(folder / "equivalence.toml")
    return Planner(config, "suite", Cache(folder / "cache")).plan(outline(config, "suite"))


SPARE = (
    "consolidated.safetensors",
    "model.fp32-00001-of-00002.safetensors",
    "flax_model.msgpack",
    "step-9/config.json",
)


@pytest.mark.parametrize(
    ("loaded", "others"),
    [
        (["model.safetensors"], ["pytorch_model.bin"]),
        (["model.safetensors.index.json", "part-1.safetensors", "part-2.safetensors"], ["pytorch_model.bin"]),
        (["pytorch_model.bin", "adapter_model.bin"], ["pytorch_model.fp32-00001-of-00002.bin"]),
        (["model.safetensors", "adapter_model.safetensors", "second_tokenizer/tokenizer.json"], ["adapter_model.bin"]),
    ],
)
def test_only_the_weights_that_load_are_fetched(hub, tmp_path, loaded, others):
    shards = {"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}
    write(hub.main, "config.json", *loaded, *others, *SPARE, index=shards)
    sources.weights_folder(Named("model", "me/model"), tmp_path)

    assert hub.fetched == {"config.json", *loaded}


def test_mms_fetches_the_weights_of_its_clips_language(hub, tmp_path):
    shutil.copytree(MODELS / "wav2vec2-mini", hub.main)
    write(hub.main, "config.json", config={"architectures": ["Wav2Vec2ForCTC"], "adapter_attn_dim": 4})
    write(hub.main, "vocab.json", "vocabs/por.txt", vocab={"eng": {}, "por": {}})
    write(hub.main, *(f"adapter.{code}.{kind}" for code in ("eng", "por") for kind in ("bin", "safetensors")))
    plan(tmp_path, model="me/model", clips=write_clips(tmp_path, "pt_1"))

    assert {name for name in hub.fetched if not name.endswith(".json")} == {
        "model.safetensors",
        "adapter.por.safetensors",
    }


def test_a_hub_id_names_a_subfolder_and_a_revision(hub, tmp_path):
    granite = MODELS / "granite-mini"
    shutil.copytree(granite, hub.main / "base", ignore=shutil.ignore_patterns("adapter_*"))
    shutil.copytree(granite, hub.proposed / "runs" / "step-9")
    table = {
        "model": "me/model/base",
        "adapter": "me/model/runs/step-9@refs/pr/1",
        "clips": write_clips(tmp_path, "en_2"),
    }
    reference = plan(tmp_path, **table).reference

    assert reference.model.parts[-2:] == (COMMITS["main"], "base")
    assert reference.adapter.parts[-3:] == (COMMITS["refs/pr/1"], "runs", "step-9")
    weights = {name for name in hub.fetched if name.endswith(".safetensors")}
    assert weights == {"base/model.safetensors", "runs/step-9/adapter_model.safetensors"}


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        (Named("model", "me/model/nowhere"), "has no 'nowhere' at that revision"),
        (Named("model", "me/model@v9"), "could not be fetched"),
        (Named("model", "me/model@main", "refs/pr/1"), "another revision"),
        (Named("model", "served/a/b"), "does not exist"),
        (Named("adapter", "me/model/../other"), "does not exist"),
    ],
)
def test_a_hub_id_that_names_nothing_is_refused(hub, tmp_path, named, cause):
    write(hub.main, "config.json")
    with pytest.raises(CannotCheckError, match=cause):
        sources.config_folder(named, tmp_path)


def test_a_converted_folder_is_fetched_without_its_neighbours(hub, tmp_path):
    write(hub.main, "model.safetensors", "ct2/model.bin", "ct2/config.json", "ct2-int8/model.bin")

    assert sources.whole_folder(Named("ctranslate2", "me/model/ct2"), tmp_path).name == "ct2"
    assert hub.fetched == {"ct2/model.bin", "ct2/config.json"}


@pytest.mark.parametrize("name", ["me/model", "me/model/onnx@main", "me/model/onnx/model.onnx"])
def test_external_data_lies_behind_no_symlink_and_loads_offline(hub, tmp_path, monkeypatch, name):
    write(hub.main, "config.json", "onnx/model_q4.onnx", "onnx/model_q4.onnx_data")
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [999])
    weight = numpy_helper.from_array(np.arange(999, dtype=np.float32), "w")
    graph = helper.make_graph([helper.make_node("Neg", ["w"], ["y"])], "g", [], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, hub.main / "onnx" / "model.onnx", save_as_external_data=True, location="w[0].bin")

    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        _, (file,), _ = sources.graph_paths(
            name, tmp_path / str(offline), None, lambda one: read_signature(one).sidecars
        )

        assert onnxruntime.InferenceSession(file).run(None, {})[0][-1] == -998
        assert not any(map(Path.is_symlink, file.parent.iterdir()))
        assert (file.parents[1] / "config.json").is_file()
    assert hub.fetched == {"config.json", "onnx/model.onnx", "onnx/w[0].bin"}
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hub").warnings


def test_weights_load_without_the_adapter_beside_them_where_symlinks_are_refused(monkeypatch):
    def refuse(*_, **__):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr("os.symlink", refuse)
    family = open_family(folder := MODELS / "granite-mini", Settings())

    assert has_adapter(load_model(family, folder).model)
    assert not has_adapter(load_weights(family, folder).model)
