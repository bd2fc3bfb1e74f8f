"""Makes the engine's real launches, and has Triton compile each for the given card instead of running it."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from engine.bench import cases
from engine.kernels.gpu.kernels import Card, GpuKernels
from engine.kernels.interface import Heads, Reach


class AbsentCard:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main():
    compiled = {}

    def compile_instead(kernel, grid):
        def launch(*args, **options):
            binary = kernel.warmup(*args, grid=grid, **options)
            compiled[binary.hash] = binary

        return launch

    triton.runtime.driver.set_active(AbsentCard())
    JITFunction.__getitem__ = compile_instead
    cards = (Card(processors, int(sys.argv[1]) // 10) for processors in (1, 132))
    small, large = (GpuKernels(torch.device("cpu"), torch.bfloat16, card) for card in cards)
    cases.attend(small, Heads(32, 8, 128), [3], [-1], normed=True)
    cases.attend(large, Heads(9, 3, 64), [3], [-1])
    cases.attend(large, Heads(7, 1, 80), [3], [-1], reach=Reach(4096, sinks=torch.zeros(7)))
    cases.attend(large, Heads(8, 4, 256), [3], [-1], reach=Reach(4096, soft_cap=50.0))
    for adding in (False, True):
        cases.add_rms_norm(large, 2, 4096, adding=adding)
    cases.linear_int8(large, 1, 64, 4096)
    cases.linear_int8(large, 200, 256, 4096, biased=False)
    cases.gated_silu(large, 2, 14336)
    cases.sample(large, *cases.varied_draws(2, 151936))
    for binary in compiled.values():
        sizes = {"cubin_bytes": len(binary.asm["cubin"]), "shared_bytes": binary.metadata.shared}
        print(json.dumps({"name": binary.name, "uses_tensor_cores": "mma" in binary.asm["ptx"], **sizes}))
    return list(compiled.values())


if __name__ == "__main__":
    main()
