"""Reads NVIDIA's driver through nvidia-smi, and checks that the installed torch can use it. Loads no torch."""

import runpy
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

OLDEST_GPU = 8  # the compute capability of Ampere, which Triton and bfloat16 need
OLDEST_DRIVERS = {"12": 525, "13": 580}  # by the major version of CUDA
TIMEOUT_SECONDS = 60
CONTROL_DEVICE = Path("/dev/nvidiactl")
TOO_OLD = "the GPU is older than Ampere"


class NoGpu(Exception):
    """No GPU can be used. The message is a clause that says why."""

    @property
    def refusal(self) -> str:
        """The error message for a user who asked for a GPU."""
        return f"The GPU can't be used: {self}. Set device to cpu to run without it."


def has_tool() -> bool:
    """Returns whether nvidia-smi is on the path."""
    return shutil.which("nvidia-smi") is not None


def is_installed() -> bool:
    """Returns whether this machine has NVIDIA's driver, in which case running on the CPU needs explaining."""
    return has_tool() or CONTROL_DEVICE.exists()


def query(*fields: str) -> list[list[str]]:
    """Returns these nvidia-smi fields for each GPU. Raises `NoGpu`."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise NoGpu(f"nvidia-smi didn't answer in {TIMEOUT_SECONDS} seconds") from None
    except OSError as error:
        raise NoGpu(f"nvidia-smi can't be run ({error.strerror})") from None
    if done.returncode:
        output = " ".join(f"{done.stdout} {done.stderr}".split())[:300].rstrip(".")
        raise NoGpu(f"nvidia-smi failed with status {done.returncode}" + (f" ({output})" if output else ""))
    return [[field.strip() for field in line.split(",")] for line in done.stdout.splitlines()]


def check_driver() -> None:
    """Raises `NoGpu` unless nvidia-smi works, and the driver is new enough for torch's CUDA."""
    versions = [row[0] for row in query("driver_version")]  # alone, since an old driver refuses fields that it lacks
    if (cuda := _torch_cuda()) is None:
        raise NoGpu("the installed torch is built without CUDA")
    oldest = OLDEST_DRIVERS.get(cuda.partition(".")[0], max(OLDEST_DRIVERS.values()))
    for version in versions:
        major, dot, _ = version.partition(".")
        if dot and major.isdecimal() and int(major) < oldest:
            raise NoGpu(f"the NVIDIA driver is version {version}, and CUDA {cuda} needs {oldest} or later")


def _torch_cuda() -> str | None:
    """Returns `torch.version.cuda`, without the seconds and the memory that importing torch takes."""
    spec = find_spec("torch")
    assert spec and spec.origin
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
