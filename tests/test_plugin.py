"""The gate through pytest, in a project outside this one."""

# pytester forgets what its runs import, and this module must remember the server that it started.
import multiprocessing.forkserver  # noqa: F401
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pebble  # noqa: F401
import pytest
import safetensors.numpy

import harness.pytest_gate.session  # noqa: F401
from devkit.projects import MODELS, edited_json, results_in, update_json, write_clips
from tests.projects import edited_rows, golden_file, record, write_project

GATE = ("-m", "equivalence", "--equiv-no-probes")
NATIVE_TESTS = 6
USERS_TEST = "def test_of_the_user(): pass"


@pytest.fixture
def project(pytester):
    record(pytester.path)
    return pytester


def results(project):
    return results_in(project.path)


def causes(project):
    return [(finding.pipeline, finding.stage) for finding in results(project).findings if not finding.follows]


def change_golden_text(project, *cases):
    with edited_json(golden_file(project.path)) as golden:
        for case in cases:
            golden["cases"][case]["text"] = "Something else."


def test_a_merge_with_the_wrong_scale_is_one_cause(pytester, exported, monkeypatch):
    # Where these are set, pytest repeats each failure whole in its short summary.
    for name in ("CI", "BUILD_NUMBER"):
        monkeypatch.delenv(name, raising=False)
    model, merged = MODELS / "granite-mini", shutil.copytree(exported("granite-mini") / "merged", pytester.path / "m")
    weights = safetensors.numpy.load_file(merged / "model.safetensors")
    adapter = safetensors.numpy.load_file(model / "adapter_model.safetensors")
    for name in [name for name in adapter if "lora_A" in name]:
        layer = name[name.index("layers.") :].replace("lora_A.", "")
        (target,) = [key for key in weights if "language_model" in key and key.endswith(layer)]
        # As if alpha / r, which is a half, had been forgotten.
        weights[target] = weights[target] + 0.5 * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
    safetensors.numpy.save_file(weights, merged / "model.safetensors", {"format": "pt"})
    write_clips(pytester.path, "en_2", "en_6")
    record(pytester.path, model=model)
    write_project(pytester.path, model=model, merged="m", pipelines=["merged"])
    outcome = pytester.runpytest(*GATE)
    assert outcome.ret == pytest.ExitCode.TESTS_FAILED
    assert causes(pytester) == [("merged", "weights")]
    assert str(outcome.stdout).count(results(pytester).findings[0].message.splitlines()[1]) == 1


def shift_cached_positions(file):
    model = onnx.load(file)
    nodes = list(model.graph.node)
    lookup = next(node for node in nodes if node.op_type == "Gather" and "embed_positions" in node.input[0])
    past = next(value.name for value in model.graph.input if ".decoder." in value.name)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "one"))
    shift = [
        onnx.helper.make_node("Shape", [past], ["past_length"], start=2, end=3),
        onnx.helper.make_node("Min", ["past_length", "one"], ["is_cached"]),
        onnx.helper.make_node("Add", [lookup.input[1], "is_cached"], ["shifted"]),
    ]
    lookup.input[1] = "shifted"
    for node in reversed(shift):
        model.graph.node.insert(nodes.index(lookup), node)
    onnx.save(model, file)


def test_a_cached_position_off_by_one_fails_though_the_text_is_unchanged(project, exported):
    export = shutil.copytree(exported("marian-mini") / "onnx", project.path / "onnx")
    shift_cached_positions(export / "decoder.onnx")
    write_project(project.path, onnx="onnx", pipelines=["onnx"])
    outcome = project.runpytest(*GATE)
    outcome.assert_outcomes(failed=3, passed=NATIVE_TESTS + 2)
    assert causes(project) == [("onnx", "step")]
    native, shifted = (pipeline.cases for pipeline in results(project).suites["suite"].pipelines.values())
    assert any(shifted[case].text == native[case].text for case in native)
    assert len([line for line in outcome.outlines if line.startswith("FAILED equivalence.toml")]) == 1
    outcome.stdout.fnmatch_lines(
        ["*position ids*", "*2 other cases fail the same way", "Not listed: 2 more tests that failed*"]
    )


def test_an_edited_golden_fails_and_junit_has_every_test(project):
    change_golden_text(project, "es_1", "es_2")
    outcome = project.runpytest(*GATE, "--junitxml=junit.xml")
    assert causes(project) == [("native", "golden")]
    outcome.stdout.fnmatch_lines(["*golden*Something else.", "*native*Good morning.", "*--equiv-update*"])
    tests = {test.get("name"): len(test) for test in ElementTree.parse(project.path / "junit.xml").iter("testcase")}
    assert len(tests) == NATIVE_TESTS
    assert [name.rpartition("/")[2] for name, failed in tests.items() if failed] == ["es_1", "es_2", "check:golden"]


def test_a_missing_golden_fails_until_it_is_recorded(pytester):
    write_project(pytester.path)
    pytester.runpytest(*GATE).stdout.fnmatch_lines(["*this suite has no golden", "*1 failed*"])
    assert not golden_file(pytester.path).exists()
    pytester.runpytest(*GATE, "--equiv-update").assert_outcomes(passed=NATIVE_TESTS)
    pytester.runpytest(*GATE).assert_outcomes(passed=NATIVE_TESTS)


def test_a_golden_entry_whose_clip_is_gone_fails(project):
    write_clips(project.path, "es_1", "es_2")
    outcome = project.runpytest(*GATE)
    assert outcome.ret == pytest.ExitCode.TESTS_FAILED
    outcome.stdout.fnmatch_lines(["*no longer has 1 of the golden's cases: es_3"])


def test_a_wer_regression_is_recorded_only_when_accepted(project):
    before = golden_file(project.path).read_bytes()
    write_project(project.path, generate={"max_new_tokens": 5})
    assert project.runpytest(*GATE).ret == pytest.ExitCode.TESTS_FAILED
    assert causes(project) == [("native", "golden"), ("native", "wer")]
    refused = project.runpytest(*GATE, "--equiv-update")
    assert refused.ret == pytest.ExitCode.TESTS_FAILED
    refused.stdout.fnmatch_lines(["*golden not updated: WER has risen*", "*--equiv-accept-regression*"])
    assert golden_file(project.path).read_bytes() == before
    assert project.runpytest(*GATE, "--equiv-update", "--equiv-accept-regression").ret == pytest.ExitCode.OK
    assert project.runpytest(*GATE).ret == pytest.ExitCode.OK


@pytest.mark.parametrize(
    ("arguments", "cases"),
    [
        ((*GATE, "-k", "es_2"), ["es_2"]),
        (("--equiv-no-probes", "equivalence.toml::suite/native/es_3"), ["es_3"]),
        ((*GATE, "-k", "not es_2"), ["es_1", "es_2", "es_3"]),
    ],
    ids=["keyword", "node id", "WER needs every case"],
)
def test_a_partial_run_says_so_and_records_nothing(project, arguments, cases):
    outcome = project.runpytest(*arguments)
    assert outcome.ret == pytest.ExitCode.OK
    outcome.stdout.fnmatch_lines(["EQUIVALENT (partial run)*"])
    assert list(results(project).suites["suite"].cases) == cases
    golden_file(project.path).unlink()
    outcome = project.runpytest(*arguments, "--equiv-update")
    assert outcome.ret != pytest.ExitCode.OK
    outcome.stdout.fnmatch_lines(["*golden not updated: only part*"])
    assert not golden_file(project.path).exists()


def test_a_cause_outside_the_selected_tests_still_fails_the_run(project):
    golden_file(project.path).unlink()
    outcome = project.runpytest(*GATE, "-k", "es_2")
    assert outcome.ret == pytest.ExitCode.TESTS_FAILED
    outcome.stdout.fnmatch_lines(["*this suite has no golden"])


def test_exit_first_and_last_failed(project):
    assert project.runpytest(*GATE, "-x").ret == pytest.ExitCode.OK
    assert results(project).complete
    before = golden_file(project.path).read_bytes()
    change_golden_text(project, "es_2")
    outcome = project.runpytest(*GATE, "-x")
    outcome.assert_outcomes(passed=2, failed=1)
    outcome.stdout.fnmatch_lines(["*Something else.", "NOT EQUIVALENT (partial run)*"])
    golden_file(project.path).write_bytes(before)
    project.runpytest(*GATE, "--lf").assert_outcomes(passed=1)
    assert not results(project).complete


@pytest.mark.parametrize("stop", ["raise KeyboardInterrupt", "pytest.exit('enough', 0)"])
def test_an_interrupted_run_records_nothing_and_leaves_no_passing_report(project, stop):
    golden_file(project.path).unlink()
    project.makeconftest(f"import pytest\ndef pytest_runtest_setup(item):\n    if 'es_3' in item.name: {stop}")
    project.runpytest(*GATE, "-x", "--equiv-update", no_reraise_ctrlc=True)
    assert not golden_file(project.path).exists()
    assert results(project).verdict == "error"


@pytest.mark.parametrize("ini", ["", "[pytest]\ntestpaths = tests"])
@pytest.mark.parametrize("start", [".", "tests"])
def test_the_file_is_found_whatever_the_testpaths_and_the_folder(project, monkeypatch, ini, start):
    project.makepyfile(**{"tests/test_user": USERS_TEST})
    if ini:
        project.makeini(ini)
    monkeypatch.chdir(start)
    project.runpytest(*GATE).assert_outcomes(passed=NATIVE_TESTS, deselected=1)


def test_last_failed_finds_a_file_outside_the_testpaths(project):
    project.makepyfile(**{"tests/test_user": USERS_TEST})
    project.makeini("[pytest]\ntestpaths = tests")
    change_golden_text(project, "es_2")
    project.runpytest(*GATE).assert_outcomes(passed=NATIVE_TESTS - 2, failed=2)
    project.runpytest(*GATE, "--lf").assert_outcomes(passed=0, failed=2)


def test_another_file_in_a_folder_that_pytest_skips(pytester):
    build = pytester.mkdir("build")
    record(build)
    (build / "equivalence.toml").rename(build / "nightly.toml")
    outcome = pytester.runpytest(*GATE, "--equiv-config=build/nightly.toml", "--equiv-report=out")
    outcome.assert_outcomes(passed=NATIVE_TESTS)
    assert (pytester.path / "out" / "index.html").exists()


@pytest.mark.parametrize("arguments", [(), ("-m", "not equivalence"), ("-m", "not (slow or equivalence)")])
def test_an_ordinary_run_is_untouched(pytester, arguments):
    pytester.makefile(".toml", equivalence="not even TOML")
    pytester.makepyfile(USERS_TEST)
    pytester.runpytest(*arguments).assert_outcomes(passed=1, deselected=0)
    assert not (pytester.path / "reports").exists()


def test_collection_imports_no_torch_and_leaves_the_report(project):
    project.makeconftest("import sys\ndef pytest_unconfigure():\n    assert 'torch' not in sys.modules")
    outcome = project.runpytest_subprocess("equivalence.toml", "--collect-only", "-q")
    assert outcome.ret == pytest.ExitCode.OK
    outcome.stdout.fnmatch_lines(["equivalence.toml::suite/native/es_1"])
    assert results(project).verdict == "pass"


def test_xdist_computes_nothing_twice_and_writes_one_report(project):
    change_golden_text(project, "es_1", "es_2")
    outcome = project.runpytest_subprocess(*GATE, "-n", "2", "--equiv-no-cache")
    outcome.assert_outcomes(passed=3, failed=3)
    assert str(outcome.stderr).count("suite: native, 3 texts") == 1
    outcome.stdout.fnmatch_lines(["Not listed: 2 more tests that failed*"])
    assert results(project).complete
    assert causes(project) == [("native", "golden")]


def spoil_manifest(folder):
    with edited_rows(folder) as rows:
        rows["es_2"]["id"] = "es_1"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: write_project(folder, adaptor="x"), "did you mean 'adapter'"),
        (lambda folder: (folder / "equivalence.toml").unlink(), "equiv init"),
        (spoil_manifest, "clips.jsonl:2"),
        (lambda folder: golden_file(folder).write_text("<<<<<<< HEAD"), "merge-conflict"),
    ],
)
def test_bad_input_is_a_usage_error_with_one_message(project, spoil, message):
    spoil(project.path)
    outcome = project.runpytest(*GATE)
    output = f"{outcome.stdout}\n{outcome.stderr}"
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    assert output.count(message) == 1
    assert "Traceback" not in output
    assert results(project).verdict == "error"


def test_update_without_the_gate_is_a_usage_error(project):
    assert project.runpytest("--equiv-update").ret == pytest.ExitCode.USAGE_ERROR


def test_other_rules_fail_the_test_of_the_files_even_where_a_case_shows_them(project, exported):
    folder = shutil.copytree(exported("marian-mini") / "onnx", project.path / "onnx")
    update_json(folder / "generation_config.json", max_length=3, max_new_tokens=None)
    write_project(project.path, onnx="onnx", pipelines=["onnx"])
    project.runpytest(*GATE, "-v").stdout.fnmatch_lines(["*suite/onnx/check:files FAILED*"])
    assert results(project).findings[0].cases
