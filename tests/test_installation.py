"""The Python version checks and the container's files. No test uses the network or installs."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parent.parent
VERSION = (ROOT / ".python-version").read_text().strip()
MAJOR, MINOR = map(int, VERSION.split("."))  # fails on a patch number
NEXT_VERSION = f"{MAJOR}.{MINOR + 1}"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCKERFILE = (ROOT / "Dockerfile").read_text()
INSTALL_COMMANDS = f"`uv python install {VERSION}` or `pyenv install {VERSION}`"


def write_shell_stub(path: Path, script: str) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def write_python_stub(path: Path, version: str) -> Path:
    """The stub runs `-c CODE` with `version` as sys.version_info and `path` as sys.executable."""
    code = (
        f"import sys; sys.version_info = ({version.replace('.', ', ')}, 0); "
        f"sys.executable = {str(path)!r}; exec(sys.argv[2])"
    )
    return write_shell_stub(path, f'exec {shlex.join([sys.executable, "-S", "-c", code])} "$@"')


@pytest.fixture
def bin_directory(tmp_path):
    """The only directory on PATH. Its python3 is one version too new."""
    directory = tmp_path / "bin"
    write_python_stub(directory / "python3", NEXT_VERSION)
    for name in ("cat", "dirname", "touch"):
        (directory / name).symlink_to(shutil.which(name))
    return directory


def run_with_path(bin_directory: Path, *command: object, **environment: str):
    environment["PATH"] = str(bin_directory)
    return subprocess.run(
        command, env=environment, cwd=bin_directory, capture_output=True, text=True, timeout=30
    )


def find_python(bin_directory: Path, **environment: str) -> Path:
    result = run_with_path(bin_directory, ROOT / "scripts/find_python.sh", **environment)
    assert (result.returncode, result.stderr) == (0, "")
    return Path(result.stdout.strip())


def test_every_file_names_the_same_python_version():
    assert PYPROJECT["project"]["requires-python"] == f">={VERSION},<{NEXT_VERSION}"
    assert PYPROJECT["tool"]["mypy"]["python_version"] == VERSION
    assert re.findall(r"(?m)^ARG BASE=python:(.+)-slim-\w+$", DOCKERFILE) == [VERSION]


@pytest.mark.parametrize("name", [f"python{VERSION}", "python3"])
def test_find_python_finds_interpreter_on_path(bin_directory, name):
    expected = write_python_stub(bin_directory / name, VERSION)
    assert find_python(bin_directory) == expected


@pytest.mark.parametrize(
    ("manager", "condition"),
    [
        ("pyenv", f'"$PYENV_VERSION $*" = "{VERSION} which python"'),
        ("uv", f'"$*" = "python find --no-project --system {VERSION}"'),
    ],
    ids=["pyenv", "uv"],
)
def test_find_python_queries_version_manager(bin_directory, tmp_path, manager, condition):
    expected = write_python_stub(tmp_path / "versions/python", VERSION)
    write_shell_stub(bin_directory / manager, f"test {condition} && echo '{expected}'")
    # pyenv's shim fails like this while another version is selected.
    write_shell_stub(bin_directory / f"python{VERSION}", "echo command not found >&2; exit 127")
    assert find_python(bin_directory, PYENV_VERSION=NEXT_VERSION) == expected


def test_find_python_prefers_python_variable(bin_directory, tmp_path):
    write_python_stub(bin_directory / f"python{VERSION}", VERSION)
    expected = write_python_stub(tmp_path / "with space/python", VERSION)
    assert find_python(bin_directory, PYTHON=str(expected)) == expected


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_without_required_python_prints_install_commands(bin_directory, tmp_path, target):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, checkout)
    result = run_with_path(bin_directory, shutil.which("make"), "-C", checkout, target)
    assert result.returncode == 2
    assert INSTALL_COMMANDS in result.stderr
    assert not (checkout / ".venv").exists()


def run_build_hook(monkeypatch, version: str, is_pip: bool) -> None:
    # hatchling is installed only in pip's build environment.
    interface = SimpleNamespace(MetadataHookInterface=SimpleNamespace)
    path = ROOT / PYPROJECT["tool"]["hatch"]["metadata"]["hooks"]["custom"]["path"]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "hatchling.metadata.plugin.interface", interface)
        hook = runpy.run_path(str(path))["PythonVersionCheck"](root=ROOT)
        patch.setattr(os, "environ", {"PIP_BUILD_TRACKER": "1"} if is_pip else {})
        patch.setattr(sys, "version", f"{version}.1 (main)")
        hook.update({})


def test_build_hook_stops_only_pip_on_another_python(monkeypatch):
    run_build_hook(monkeypatch, VERSION, is_pip=True)
    run_build_hook(monkeypatch, NEXT_VERSION, is_pip=False)
    with pytest.raises(SystemExit, match=re.escape(INSTALL_COMMANDS)):
        run_build_hook(monkeypatch, NEXT_VERSION, is_pip=True)


def test_list_requirements_prints_dependencies_and_requested_extras():
    command = [sys.executable, ROOT / "scripts/list_requirements.py", "onnx", "gpu"]
    actual = subprocess.check_output(command, text=True).splitlines()
    project = PYPROJECT["project"]
    extras = project["optional-dependencies"]
    assert actual == [*project["dependencies"], *extras["onnx"], *extras["gpu"]]


def test_dockerfile_installs_dependencies_before_copying_source():
    dependency_stage = DOCKERFILE[: DOCKERFILE.index("--constraint /source/constraints.txt")]
    copied_paths = " ".join(re.findall(r"(?m)^COPY (.+) \S+$", dependency_stage)).split()
    assert copied_paths == ["pyproject.toml", "constraints.txt", "scripts/list_requirements.py"]
