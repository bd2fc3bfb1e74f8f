"""`make install` with the real make, pip and apt, on a stand-in project and on packages that hold nothing."""

import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import venv
import zipfile

import pip
import pytest

from tests.e2e.service import PATIENCE, ROOT

REQUIRED = [
    line for line in (ROOT / "requirements.txt").read_text().splitlines() if line.startswith(("torch", "triton"))
]
VERSION = REQUIRED[0].removeprefix("torch==")
CPU_BUILD = {f"torch-{VERSION}+cpu"}
CUDA_BUILD = {f"torch-{VERSION}", "triton-1", "nvidia_cublas-1"}
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """import pathlib, shutil
def build_editable(folder, *_, **__):
    return pathlib.Path(shutil.copy("project-1-py3-none-any.whl", folder)).name
build_wheel = build_editable
"""


def wheel(folder, name, version, *requires):
    folder.mkdir(parents=True, exist_ok=True)
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {"METADATA": "\n".join(metadata), "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true", "RECORD": ""}
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(f"{name}-{version}.dist-info/{file}", text)
    (folder / "index.html").write_text(f'<a href="{path.as_uri()}">{path.name}</a>')


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def install(tmp_path):
    """Runs `make install` with only local indexes, and gives what is installed beside the project."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("Makefile", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "backend.py").write_text(BACKEND)
    wheel(tmp_path, "project", 1, *REQUIRED)
    wheel(tmp_path / "cpu/torch", "torch", f"{VERSION}+cpu")
    wheel(tmp_path / "pypi/torch", "torch", VERSION, "triton", "nvidia-cublas")
    wheel(tmp_path / "pypi/triton", "triton", 1)
    wheel(tmp_path / "pypi/nvidia-cublas", "nvidia_cublas", 1)
    venv.create(tmp_path / ".venv", symlinks=True)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "pip").symlink_to(pip.__path__[0])
    program(tmp_path / ".venv/bin/pip", 'exec .venv/bin/python -m pip "$@"')
    env = {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": (tmp_path / "pypi").as_uri(),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_CACHE_DIR": "1",
        "TORCH_CPU_INDEX": (tmp_path / "cpu").as_uri(),
    }

    def run(**changes):
        subprocess.run(["make", "install"], cwd=tmp_path, env=env | changes, check=True, timeout=PATIENCE)
        return {path.stem for path in packages.glob("*.dist-info")} - {"project-1"}

    return run


@pytest.mark.skipif(shutil.which("nvidia-smi") or os.access("/dev/nvidiactl", os.F_OK), reason="this machine has a GPU")
def test_nvidias_libraries_and_triton_are_installed_only_once_there_is_a_gpu(install, tmp_path):
    assert install() == CPU_BUILD
    program(tmp_path / "bin/nvidia-smi", "")
    assert install() == CUDA_BUILD


def test_pypi_stands_in_when_the_index_of_the_cpu_build_cannot_be_reached(install):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert install(TORCH="cpu", TORCH_CPU_INDEX=f"http://127.0.0.1:{deaf.getsockname()[1]}") == CUDA_BUILD


@pytest.mark.skipif(not shutil.which("apt-get"), reason="this system has no apt")
@pytest.mark.parametrize("lock", ["lists/lock", "lock-frontend", "archives/lock"])
def test_a_missing_program_is_installed_once_apt_is_free(tmp_path, lock):
    """apt has a root of its own here, and installs the program with a stand-in for dpkg."""
    for folder in ("lists/partial", "archives/partial", "repository", "empty"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "status").touch()
    (tmp_path / "repository/wanted.deb").write_text("x")
    package = "Package: wanted\nVersion: 1\nArchitecture: all\nFilename: ./wanted.deb\nSize: 1\nDescription: x\n"
    (tmp_path / "repository/Packages").write_text(f"{package}SHA256: {hashlib.sha256(b'x').hexdigest()}\n")
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] file:{tmp_path}/repository ./\n")
    program(tmp_path / "bin/sudo", 'exec "$@"')
    program(tmp_path / "dpkg", f'case "$*" in *--unpack*) cp /bin/true {tmp_path}/bin/wanted ;; esac')
    folders = {"State": "", "State::status": "status", "Cache": "", "Log": "", "Etc": "", "Etc::parts": "empty"}
    settings = [f'Dir::{name} "{tmp_path / path}";' for name, path in (folders | {"Bin::dpkg": "dpkg"}).items()]
    (tmp_path / "apt.conf").write_text("\n".join(settings))
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "APT_CONFIG": str(tmp_path / "apt.conf")}
    with (tmp_path / lock).open("w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        require = subprocess.Popen([ROOT / "scripts/require", "wanted"], env=env, stderr=subprocess.PIPE, text=True)
        waited = any(line.startswith("Waiting") for line in require.stderr)
    assert (require.communicate(timeout=PATIENCE)[1], require.returncode, waited) == ("", 0, True)
    assert (tmp_path / "bin/wanted").exists()
