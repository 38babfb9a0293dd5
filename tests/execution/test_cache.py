"""The cache saves work and never changes a verdict."""

import os
import shutil
import subprocess
import sys
import time

import onnx
import pytest
from safetensors.torch import load_file, save_file

from devkit.projects import CLIPS, MODELS, REPOSITORY, edited_json, write_clips
from harness.execution.cache import Cache, open_cache
from tests.gate import equiv
from tests.projects import finish, own_model, record, run, start, write_project


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def computed(outcome):
    return {name: pipeline.computed for name, pipeline in outcome.suite.pipelines.items()}


def edit_in_place(file, count=400):
    """Halves or doubles the file's last floats. Its size and modification time stay."""
    status, content = file.stat(), bytearray(file.read_bytes())
    content[-count + 2 :: 4] = bytes(byte ^ 0x80 for byte in content[-count + 2 :: 4])
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_remembered_digest_does_not_survive_an_edit_in_place(tmp_path):
    cache, file = Cache(tmp_path), tmp_path / "weights"
    file.write_bytes(bytes(2 << 20))
    time.sleep(2.1)
    before = cache.digest(file)
    assert cache.size()
    edit_in_place(file)
    assert cache.digest(file) != before


def test_edited_weights_and_configs_are_computed_again(tmp_path):
    model = own_model(tmp_path)
    record(tmp_path, model="model")
    assert computed(run(tmp_path)) == {"native": 0}
    edit_in_place(model / "model.safetensors")
    assert computed(run(tmp_path)) == {"native": 3}
    with edited_json(model / "generation_config.json") as config:
        config["max_new_tokens"] = 3
    assert len(run(tmp_path).suite.golden.cases["es_1"].tokens) == 3


def test_an_edited_adapter_and_an_edited_clip_are_computed_again(tmp_path):
    model = shutil.copytree(MODELS / "granite-mini", tmp_path / "model")
    (tmp_path / "audio").mkdir()
    for name in ("en_2.flac", "en_6.flac"):
        shutil.copy(CLIPS / name, tmp_path / "audio")
    record(tmp_path, model="model", clips="audio")
    shutil.copy(CLIPS / "uk_2.flac", tmp_path / "audio" / "en_6.flac")
    (finding,) = run(tmp_path).findings
    assert (finding.cases, "input has changed" in finding.message) == (["en_6"], True)
    edit_in_place(model / "adapter_model.safetensors")
    assert computed(run(tmp_path)) == {"native": 2}


def test_an_edited_sidecar_fails_and_only_its_pipeline_runs_again(tmp_path, exported):
    graph = shutil.copytree(exported("marian-mini") / "onnx", tmp_path / "onnx") / "encoder.onnx"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="encoder.data")
    record(tmp_path, onnx="onnx", pipelines=["onnx"])
    edit_in_place(graph.with_suffix(".data"), count=4000)
    outcome = run(tmp_path)
    assert (outcome.status, computed(outcome)) == (1, {"native": 0, "onnx": 3})


def test_our_own_code_and_library_versions_are_in_the_key(tmp_path):
    def machine_key():
        script = "from harness.execution.machine import machine_key; print(machine_key(False))"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    package = shutil.copytree(REPOSITORY / "harness", tmp_path / "harness")
    keys = [machine_key(), machine_key()]
    (package / "decoding" / "loop.py").write_text("# edited")
    keys.append(machine_key())
    (tmp_path / "onnxruntime-0.1.dist-info").mkdir()
    (tmp_path / "onnxruntime-0.1.dist-info" / "METADATA").write_text("Name: onnxruntime\nVersion: 0.1")
    keys.append(machine_key())
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3]


def test_damaged_entries_are_computed_again_and_none_is_a_pickle(tmp_path, own_cache):
    write_clips(tmp_path, "en_6")
    record(tmp_path, model=MODELS / "granite-mini", pipelines=["merged"])
    for number, file in enumerate(sorted(file for file in own_cache.rglob("*") if file.is_file())):
        content = file.read_bytes()
        assert file.suffix in ("", ".json", ".safetensors")
        assert content[4:6] not in (b"\x80\x04", b"\x80\x05")
        file.write_bytes([b"", content[:-1], content[:-1] + bytes([content[-1] ^ 1])][number % 3])
    outcome = run(tmp_path)
    assert (outcome.status, computed(outcome)) == (0, {"native": 1, "merged": 1})


def test_two_runs_at_once_while_one_keeps_evicting(tmp_path, own_cache, monkeypatch):
    record(tmp_path, pipelines=["manual"])
    equiv(tmp_path, "cache", "--clear")
    other = start(tmp_path, "--report", "other")
    monkeypatch.setenv("EQUIV_CACHE_GB", "0")
    while other.poll() is None:
        assert run(tmp_path).status == 0
    assert finish(other)[0] == 0


def test_the_size_cap_evicts_the_least_recently_used(tmp_path):
    cache = Cache(tmp_path)
    for name in "abc":
        cache.put(name, bytes(1000))
        time.sleep(0.02)
    cache.get("a")
    cache.prune(cap=2500)
    assert [name for name in "abc" if cache.get(name)] == ["a", "c"]


def test_clearing_leaves_the_users_files_and_no_cache_keeps_nothing(tmp_path, own_cache):
    record(tmp_path)
    (own_cache / "mine.txt").touch()
    assert computed(run(tmp_path, "--no-cache")) == {"native": 3}
    assert equiv(tmp_path, "cache", "--clear").status == 0
    run(tmp_path, "--no-cache")
    assert [file.name for file in own_cache.rglob("*") if file.is_file()] == ["mine.txt"]


def test_a_warm_run_imports_no_torch_and_starts_no_worker(tmp_path):
    record(tmp_path, pipelines=["manual"])
    status, output = finish(start(tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}))
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert status == 0
    assert "harness.cli" in imported
    assert not imported & {"torch", "transformers", "onnxruntime", "pebble"}


def test_results_do_not_depend_on_the_number_of_workers(tmp_path):
    write_project(tmp_path, pipelines=["manual"])
    one, three = (run(tmp_path, "--no-cache", "--workers", count).suite for count in (1, 3))
    assert one.golden == three.golden
    assert one.pipelines["manual"].cases == three.pipelines["manual"].cases


def test_a_file_that_changes_during_the_run_is_no_pass(tmp_path):
    own_model(tmp_path)
    meddler = [sys.executable, "-c", "open('model/config.json', 'a').write(' ')", "{text}"]
    write_project(tmp_path, model="model", pipelines=["app"], extra={"app": {"command": meddler}})
    outcome = run(tmp_path)
    assert outcome.suite.pipelines["app"].verdict == "error"
    assert "config.json: has changed since the run began" in outcome.output


def test_one_precision_does_not_answer_for_another(tmp_path):
    weights = own_model(tmp_path) / "model.safetensors"
    save_file({name: x.bfloat16().float() for name, x in load_file(weights).items()}, weights, {"format": "pt"})
    stages = {}
    for precision in ("int8", "fp16", "bf16"):
        write_project(tmp_path, merged="model", precision=precision, pipelines=["merged"])
        stages[precision] = [stage for pipeline, stage in run(tmp_path).causes if pipeline == "merged"]
    assert stages == {"int8": [], "fp16": ["weights"], "bf16": []}


def test_a_folder_that_is_left_half_made_takes_no_room(tmp_path):
    cache = Cache(tmp_path)
    with pytest.raises(OSError), cache.filling("model") as folder:
        (folder / "weights").write_bytes(b"half")
        raise OSError
    assert (cache.folder("model"), cache.size()) == (None, 0)


def key_in_a_new_process(folder, setup=""):
    script = f"{setup}\nfrom harness.execution.machine import software_key; print(software_key())"
    return subprocess.check_output([sys.executable, "-c", script], cwd=folder)


@pytest.mark.parametrize("found_by", ["path", "import hook"])
def test_an_edit_in_a_checkout_of_a_library_changes_the_key(tmp_path, found_by):
    package = tmp_path / "checkout" / "peft"
    (package / "tuners").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError")
    (package / "tuners" / "lora.py").write_bytes(bytes(400))
    setup = f"import sys; sys.path.insert(0, {str(package.parent)!r})"
    if found_by == "import hook":
        setup = f"""
import sys, importlib.machinery as machinery
class Editable:
    def find_spec(name, path, target=None):
        return machinery.PathFinder.find_spec(name, [{str(package.parent)!r}]) if name == "peft" else None
sys.meta_path.append(Editable)"""
    before = key_in_a_new_process(tmp_path, setup)
    (package / "__pycache__").mkdir()
    (package / "__pycache__" / "lora.pyc").touch()
    assert key_in_a_new_process(tmp_path, setup) == before
    edit_in_place(package / "tuners" / "lora.py")
    assert key_in_a_new_process(tmp_path, setup) != before


def test_another_commit_of_a_library_with_the_same_version_changes_the_key(tmp_path):
    site = tmp_path / "site-packages"
    for folder in ("peft", "peft-1.0.dev0.dist-info"):
        (site / folder).mkdir(parents=True)
    (site / "peft" / "__init__.py").touch()
    (site / "peft-1.0.dev0.dist-info" / "METADATA").write_text("Name: peft\nVersion: 1.0.dev0")
    keys = []
    for digest in ("one", "other", "one"):
        (site / "peft-1.0.dev0.dist-info" / "RECORD").write_text(f"peft/__init__.py,sha256={digest},0")
        keys.append(key_in_a_new_process(tmp_path, f"import sys; sys.path.insert(0, {str(site)!r})"))
    assert [keys.index(key) for key in keys] == [0, 1, 0]


def test_an_edit_in_a_module_that_remote_code_imports_is_seen(tmp_path):
    model, helper = own_model(tmp_path), tmp_path / "library" / "own_helper.py"
    helper.parent.mkdir()
    helper.write_text("def prepare(): pass")
    (model / "own.py").write_text(
        "import own_helper\nfrom transformers import MarianMTModel\n"
        "own_helper.prepare()\nclass Own(MarianMTModel): pass"
    )
    with edited_json(model / "config.json") as config:
        config["auto_map"] = {"AutoModelForSeq2SeqLM": "own.Own"}
    write_project(tmp_path, model="model", trust_remote_code=True)
    paths = os.pathsep.join(filter(None, [str(helper.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "PYTHONPATH": paths}
    assert finish(start(tmp_path, "--update", env=environment))[0] == 0
    helper.write_text("def prepare(): raise ValueError('the helper was edited')")
    status, output = finish(start(tmp_path, env=environment))
    assert (status, "the helper was edited" in output) == (2, True), output


def test_no_cache_needs_no_cache_that_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("EQUIV_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    with open_cache(reuse=False) as cache:
        cache.put("a", b"kept")
        assert cache.get("a") == b"kept"
    assert not any((tmp_path / "scratch").iterdir())
    monkeypatch.setattr("tempfile.tempdir", None)
    write_project(tmp_path)
    assert run(tmp_path).status == 2
    assert run(tmp_path, "--no-cache", "--update").status == 0
