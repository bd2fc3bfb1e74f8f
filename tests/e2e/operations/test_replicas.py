from tests.e2e.service import CREDENTIALS, Service, wait_for
from tests.workers.nvidia import needs_torch_with_cuda, pretend_gpus


@needs_torch_with_cuda
def test_a_node_gives_a_replica_a_gpu_and_says_why_another_fits_nowhere(checkpoint, tmp_path):
    """The GPU is only reported, so the engine that is sent to it finds none, and must not quietly use the CPU."""
    env = pretend_gpus(tmp_path, "0, GPU-0123, 9.0, 8192, 8000") | CREDENTIALS | {"CUDA_VISIBLE_DEVICES": "0"}
    flags = ["--model", checkpoint, "--replicas", "2", "--gpu-memory-utilization", "0.75"]
    with Service(tmp_path / "data", *flags, **env) as service:
        wait_for(lambda: service.log.count("can't be loaded") >= 2, "both refusals")
        assert "It fits on no GPU of this node: GPU 0 has 1.8 GiB left, and it needs 6.0 GiB" in service.log
        assert "The GPU can't be used" in service.log


def test_a_context_that_the_model_lacks_fails_a_replica_with_the_cause_before_it_is_placed(checkpoint, tmp_path):
    env = pretend_gpus(tmp_path, "0, GPU-0123, 9.0, 8192, 8000") | CREDENTIALS | {"CUDA_VISIBLE_DEVICES": "0"}
    with Service(tmp_path / "data", "--model", checkpoint, "--max-model-len", "9000000", **env) as service:
        wait_for(lambda: "can't be loaded" in service.log, "the refusal")
        assert "max_model_len" in service.log
