"""The built wheel does the job in a new environment that has only what the wheel asks for."""

import os
import shutil
import subprocess
import sys
import venv

from devkit.projects import MODELS, REPOSITORY, results_in, write_clips, write_suite


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_gates_through_both_fronts(tmp_path, request):
    source, project, home = tmp_path / "source", tmp_path / "project", tmp_path / "venv"
    # torch is gigabytes, and pytest keeps the folders of its last runs.
    request.addfinalizer(lambda: shutil.rmtree(home, ignore_errors=True))
    shutil.copytree(REPOSITORY / "harness", source / "harness")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(home, symlinks=True, with_pip=True)
    run(home / "bin" / "pip", "install", "--constraint", REPOSITORY / "constraints.txt", wheel, cwd=tmp_path)

    write_suite(project, model=MODELS / "wav2vec2-mini", clips=write_clips(project, "en_6"))
    assert "recorded 1 case" in run(home / "bin" / "equiv", "check", "--update", cwd=project)
    assert "\nEQUIVALENT" in run(home / "bin" / "pytest", "-m", "equivalence", "--equiv-no-cache", cwd=project)
    assert list(results_in(project).suites["suite"].pipelines) == ["native", "manual", "onnx"]
    assert "data:audio" in (project / "reports" / "index.html").read_text("utf-8")
