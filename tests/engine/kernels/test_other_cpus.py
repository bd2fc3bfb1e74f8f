import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it builds for other CPUs from x86-64")
@pytest.mark.parametrize(
    ("target", "multiply_add", "in_integers", "host"),
    [
        ("x86-64", r"mulps\s.*%xmm", "pmaddwd", {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}),
        ("avx512", r"vfmadd\d+ps\s.*%zmm", r"vpmaddwd\s.*%zmm", {}),
        ("neon", r"fmla\s+v\d+\.4s", r"sm(ull|lal)2?\s+v\d+\.4s", {}),
    ],
    ids=["x86-64", "avx512", "neon"],
)
def test_the_kernels_use_vectors_and_are_right_at_that_width(tmp_path, target, multiply_add, in_integers, host):
    """NEON has AVX2's width, so its build is only compiled."""
    command = [sys.executable, "-m", "tests.engine.kernels.other_cpu", target, tmp_path / "code.s"]
    environment = os.environ | host | {"NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    code = (tmp_path / "code.s").read_text()
    assert len(re.findall(multiply_add, code)) > 150  # the tiles alone have more
    assert len(re.findall(in_integers, code)) > 50
