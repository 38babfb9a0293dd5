"""The built wheel does the job in a new environment that has only what the wheel asks for."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from devkit.projects import MODELS, REPOSITORY, results_in, write_clips, write_suite


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lend_torch(home):
    """It is gigabytes, so the new environment gets links to ours."""
    libraries = Path(sysconfig.get_path("purelib", vars={"base": home}))
    for one in importlib.metadata.distributions():
        if re.fullmatch("torch|triton|nvidia-.*|cuda-.*", one.name):
            for top in {file.parts[0] for file in one.files} - {"..", *(path.name for path in libraries.iterdir())}:
                (libraries / top).symlink_to(one.locate_file(top))


def test_the_wheel_and_the_repository_gate_through_both_fronts(tmp_path):
    source, project, home = tmp_path / "source", tmp_path / "project", tmp_path / "venv"
    shutil.copytree(REPOSITORY / "harness", source / "harness")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "--message", "A release")):
        run("git", *command, cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(home, symlinks=True)
    lend_torch(home)
    install = (sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", "--no-compile")
    run(*install, "--constraint", REPOSITORY / "constraints.txt", wheel, cwd=tmp_path)

    write_suite(project, model=MODELS / "wav2vec2-mini", clips=write_clips(project, "en_6"))
    assert "recorded 1 case" in run(home / "bin" / "equiv", "check", "--update", cwd=project)
    assert list(results_in(project).suites["suite"].pipelines) == ["native", "manual", "onnx"]
    shutil.move(project / "reports", project / "last")

    run(*install, "--force-reinstall", "--no-deps", f"git+{source.as_uri()}", cwd=tmp_path)
    assert "\nEQUIVALENT" in run(home / "bin" / "pytest", "-m", "equivalence", cwd=project)
    assert "data:audio" in (project / "reports" / "index.html").read_text("utf-8")
    assert "suite" in run(home / "bin" / "equiv", "compare", "last", "reports", cwd=project)
