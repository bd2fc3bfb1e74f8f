import os

# The tests use the CPU even beside a GPU. Triton reads its switch when first imported, which transformers may do.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--chaos-kills", type=int, default=0, help="for each chaos test; also runs the other long tests")
    parser.addoption("--chaos-seed", type=int, default=1)
