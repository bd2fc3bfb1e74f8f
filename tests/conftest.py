import os

import pytest

# The tests use the CPU even beside a GPU. Triton reads its switch when first imported, which transformers may do.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have a core each, where a second thread would only spin
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that are too slow for CI")
    parser.addoption("--chaos-kills", type=int, default=0, help="for each chaos test")
    parser.addoption("--chaos-seed", type=int, default=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("it runs with --long")


@pytest.fixture(autouse=True)
def no_real_time_priority():
    """Later tests' processes would inherit it, and starve their own databases."""
    yield
    assert os.sched_getscheduler(0) != os.SCHED_FIFO
