"""The package as users get it: built, installed, and run away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(requirement, folder):
    """Into a new environment that borrows this one's dependencies. Returns its folder of commands."""
    home = folder / "venv"
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python"]
    run(*pip, "install", "--no-deps", requirement, folder=folder)
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(home) in run(home / "bin" / "python", "-c", "import memguard; print(memguard.__file__)", folder=folder)
    return home / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that whatever the sdist lacks is missing here too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "src" / "memguard").rglob("*.*") if "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert {"memguard/py.typed", "memguard/tools/page.html", "memguard/tools/page.css"} <= shipped


def test_from_the_wheel_help_loads_nothing_slow_and_the_demo_runs_and_is_reported(wheel, tmp_path):
    commands = install(wheel, tmp_path)
    output = run(commands / "python", "-X", "importtime", "-m", "memguard", "--help", folder=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "pytorch_lightning", "lhotse", "scipy", "matplotlib"}
    assert "ran out of memory" in run(commands / "memguard", "demo", folder=tmp_path)
    run(commands / "memguard", "report", "memguard-demo", folder=tmp_path)
    assert "<style>" in next(tmp_path.glob("memguard-demo/*.html")).read_text()
