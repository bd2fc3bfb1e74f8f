import os

import pytest
import torch

needs_torch_with_cuda = pytest.mark.skipif(not torch.version.cuda, reason="a CPU build of torch passes any GPU over")

H100 = "0, GPU-0123, 9.0, 81559, 81000"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"


def pretend_gpus(folder, *lines, driver="580.65.06"):
    """An environment in which nvidia-smi reports these lines."""
    report = "".join(f"echo '{line}'\n" for line in lines)
    return pretend_tool(folder, f'case "$1" in *=driver_version) echo {driver}; exit;; esac\n{report}')


def pretend_tool(folder, body):
    """An environment in which nvidia-smi is this script."""
    (script := folder / "nvidia-smi").write_text(f"#!/bin/sh\n{body}\n")
    script.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


UNUSABLE = {  # the words that must name each cause, and how to bring it about
    "version 570.86.15, and CUDA 13.0 needs 580": lambda folder: pretend_gpus(folder, H100, driver="570.86.15"),
    MISMATCH: lambda folder: pretend_tool(folder, f"echo '{MISMATCH}'; exit 18"),
}
