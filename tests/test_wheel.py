"""The built wheel does the job outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.gate import MODELS, REPOSITORY, write_clips, write_suite


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_gates_through_both_fronts(tmp_path):
    source, project, home = tmp_path / "source", tmp_path / "project", tmp_path / "venv"
    shutil.copytree(REPOSITORY / "harness", source / "harness")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"), cwd=tmp_path)
    # The libraries are borrowed, to save gigabytes. A path added so does not bring the editable install with it.
    (next(home.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    project.mkdir()
    write_suite(project, model=MODELS / "marian-mini", clips=write_clips(project, "es_1"), pipelines=["manual"])

    assert str(home) in run(python, "-c", "import harness; print(harness.__file__)", cwd=project)
    assert "recorded 1 case" in run(home / "bin" / "equiv", "check", "--update", cwd=project)
    assert "\nEQUIVALENT" in run(python, "-m", "pytest", "-m", "equivalence", cwd=project)
    assert "suite" in (project / "reports" / "index.html").read_text("utf-8")
