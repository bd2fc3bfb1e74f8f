import os
from pathlib import Path

import pytest

# The tests use the CPU even beside a GPU. Triton reads its switch when first imported, which transformers may do.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have a core each, where a second thread would only spin
    os.environ["OMP_NUM_THREADS"] = "1"

# What --fast leaves out, beside the tests that load a published model: whatever starts the service, runs a copy of
# the code, needs promtool or compiles for a GPU, and the sweeps over every architecture, vision family or template.
SLOW = [
    "e2e",
    "install",
    "engine/chat/test_histories.py",
    "engine/grammar/test_calls.py",
    "engine/grammar/test_published_formats.py",
    "engine/kernels/test_triton.py",
    "engine/kernels/test_triton_compiled.py",
    "engine/kernels/test_triton_operands.py",
    "engine/loader/test_gpu_memory.py",
    "engine/pooling/test_against_sentence_transformers.py",
    "engine/test_bench.py",
    "engine/test_same_answer.py",
    "engine/transformers_backend",
    "engine/vision",
    "inference_site/metrics/test_alerts.py",
    "inference_site/protocols/test_new_protocol.py",
    "inference_site/test_engine_settings.py",
]


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run only the quick tests, in under two minutes")
    parser.addoption("--long", action="store_true", help="also run the tests that are too slow for CI")
    parser.addoption("--screenshots", type=Path, help="a folder for pictures of the console's pages")
    parser.addoption("--chaos-kills", type=int, default=0, help="for each chaos test")
    parser.addoption("--placement-seconds", type=int, default=60, help="of traffic, for the test of ten models")
    parser.addoption("--chaos-seed", type=int, default=1)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--fast") and collection_path in [Path(__file__).parent / name for name in SLOW]:
        return True
    return None


def pytest_runtest_setup(item):
    if "smollm2_folder" in item.fixturenames and item.config.getoption("--fast"):
        pytest.skip("it loads a published model")
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("it runs with --long")


@pytest.fixture(autouse=True)
def no_real_time_priority():
    """Later tests' processes would inherit it, and starve their own databases."""
    yield
    assert os.sched_getscheduler(0) != os.SCHED_FIFO
