"""Makes the engine's real launches, and has Triton compile each for the given card instead of running it.

The arguments are the card's compute capability and the name of a set of launches.
"""

import json
import re
import subprocess
import sys
from itertools import product
from tempfile import NamedTemporaryFile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from engine.bench import cases, operand_cases
from engine.bench.layouts import LAYOUTS, random_weight
from engine.kernels.gpu.kernels import GpuKernels
from engine.kernels.gpu.properties import GpuProperties
from engine.kernels.interface import AttentionMask, AttentionOptions, Heads, Step
from engine.kernels.operands import ClampedSwiglu, DeltaHeads, Experts
from engine.kernels.weights import DenseWeight

# The width, the experts' middle, their count and top_k, and the gate.
QWEN3_MOE = (2048, 768, 128, 8, "silu")
GEMMA4_MOE = (2816, 704, 128, 8, "tanh")
GPT_OSS = (2880, 2880, 32, 4, ClampedSwiglu(1.702, 7.0))
QWEN3_5 = DeltaHeads(keys=16, values=48, key_size=128, value_size=128, taps=4)
WINDOW = AttentionOptions(1024)
# Each published model's attention, as `cases.paged_attention` takes it.
PUBLISHED_ATTENTION = {
    "Qwen3-8B": {"heads": Heads(32, 8, 128), "normed": True},
    "gpt-oss-20b": {"heads": Heads(64, 8, 64), "options": AttentionOptions(128, sinks=torch.zeros(64))},
    "Qwen3.5-27B": {"heads": Heads(24, 4, 256), "normed": True},
    "Gemma-3-27B": {"heads": Heads(32, 16, 128), "options": WINDOW, "normed": True, "groups": [range(2)]},
    "Gemma-4, sliding": {"heads": Heads(16, 8, 256), "options": WINDOW, "value_norm": True, "groups": [range(2)]},
    "Gemma-4, full": {"heads": Heads(16, 2, 512), "value_norm": True},
    "Qwen3-0.6B": {"heads": Heads(16, 8, 128), "normed": True},
    "Qwen3-32B": {"heads": Heads(64, 8, 128), "normed": True},
    "Qwen3-VL-30B-A3B": {"heads": Heads(32, 4, 128), "normed": True},
    "Llama-3.2-3B": {"heads": Heads(24, 8, 128)},
    "Molmo-7B-D": {"heads": Heads(28, 4, 128)},
    "GLM-4.1V": {"heads": Heads(32, 2, 128)},
    "MiniCPM-V-4.6": {"heads": Heads(8, 2, 256), "normed": True},
    "DeepSeek-V3": {"heads": Heads(128, 128, 192)},
}


class AbsentCard:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def usual(make):
    small, large = make(torch.bfloat16, 1), make(torch.bfloat16, 132)
    cases.paged_attention(small, Heads(32, 8, 128), [20], [-1], normed=True)
    cases.paged_attention(large, Heads(9, 3, 64), [20], [-1])
    cases.paged_attention(large, Heads(7, 1, 80), [20], [-1], options=AttentionOptions(4096, sinks=torch.zeros(7)))
    cases.paged_attention(large, Heads(8, 4, 256), [20], [-1], options=AttentionOptions(4096, soft_cap=50.0))
    for adding in (False, True):
        cases.add_rms_norm(large, 2, 4096, adding=adding)
    cases.linear(large, random_weight("q4_k", 64, 1024), 1, biased=False)
    cases.embed(large, random_weight("fp8_block", 64, 1024), 1)
    cases.gated_silu(large, 2, 14336)
    cases.varlen_attention(large, Heads(12, 12, 32), [3], AttentionMask())
    cases.varlen_attention(large, Heads(16, 8, 128), [3], AttentionMask(causal=True, window=65))
    cases.post_norm(large, 2, 384)
    cases.gated_gelu(large, 2, 1152, "tanh")
    cases.linear_gelu(large, 2, 64, 384, "exact", None)
    for reduction in ("mean", "max"):
        cases.pool(large, [(0, 2)], 384, reduction)
    cases.sample(large, *cases.varied_draws(2, 151936))
    operand_cases.penalize(large, 151936, 0)


def wide_heads(make):
    """Gemma 4's, and a group that is larger than a tile."""
    for heads in (Heads(16, 2, 512), Heads(71, 1, 256)):
        attend(make(torch.bfloat16, 132), heads)


def every_size(make):
    """Each tiling. Sizes off a multiple of 8 are loaded otherwise."""
    full = AttentionOptions(4096, soft_cap=50.0, sinks=torch.zeros(256))
    for size in (16, 32, 64, 128, 256, 512, 1024):
        for group in (1, 32, 64, 200):
            attend(make(torch.bfloat16, 132), Heads(group, 1, size), prompt=group == 1)
        attend(make(torch.float16, 1), Heads(400, 2, size))
        attend(make(torch.bfloat16, 1), Heads(4, 2, size - 2), full)
        attend(make(torch.float32, 132), Heads(20, 1, size), full, prompt=False)  # a prompt has the same tiles
        attend(make(torch.float32, 1), Heads(4, 2, size), prompt=False)
        for dtype in (torch.bfloat16, torch.float32):
            cases.varlen_attention(make(dtype, 132), Heads(2, 1, size), [1], AttentionMask(window=65))
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        kernels = make(dtype, 132)
        cases.paged_attention(kernels, Heads(2, 1, 1024), [1], [], normed=True)
        cases.add_rms_norm(kernels, 2, 20480, adding=True)
        cases.gated_silu(kernels, 2, 1001)
        cases.linear_gelu(kernels, 2, 1001, 32, "quick", None)
        cases.pool(kernels, [(0, 2)], 1001, "mean")
        cases.linear_gelu(kernels, 200, 201, 301, "exact", cases.INT8)
        cases.embed(kernels, random_weight("iq4_xs", 201, 301), 1)
    cases.sample(kernels, *cases.varied_draws(2, 262144))
    operand_cases.penalize(kernels, 151936, 0)


def every_layout(make):
    """Each layout's product for few rows, and the other tilings for those that need the most memory."""
    kernels = make(torch.bfloat16, 132)
    for layout, rows in [*product(LAYOUTS, [1]), *product(("q4_k", "q6_k", "int8"), (32, 64))]:
        cases.linear(kernels, random_weight(layout, 128, 1024), rows, biased=False)


def decoding_operands(make):
    kernels = make(torch.bfloat16, 132)
    mix(kernels, GEMMA4_MOE, None, [1])
    recur(kernels, QWEN3_5, [1])
    adapt(kernels, 4096, (4096, 1024, 1024), 16, [1])


def published_operands(make):
    """Each tiling at the shapes of the published models."""
    kernels = make(torch.bfloat16, 132)
    mix(kernels, GEMMA4_MOE, None, [1, 512, 8192])
    mix(kernels, GPT_OSS, "mxfp4", [1, 128, 8192])
    mix(kernels, QWEN3_MOE, "gptq", [1])
    recur(kernels, QWEN3_5, [1, 8192])
    adapt(kernels, 4096, (4096, 1024, 1024), 16, [1, 8192])
    adapt(kernels, 14336, (4096,), 256, [1, 8192])
    cases.soft_cap(kernels, 1, 262144)
    cases.multiply(kernels, 1, 6144, one_column=False, sigmoid=True)


def published_attention(make):
    for case in PUBLISHED_ATTENTION.values():
        read_and_decode(make(torch.bfloat16, 132), case)


def published_fp8(make):
    """One model of each head size, window and kind of norm."""
    for case in list(PUBLISHED_ATTENTION.values())[:6]:
        read_and_decode(make(torch.bfloat16, 132, torch.float8_e4m3fn), case)
    read_and_decode(make(torch.float16, 132, torch.float8_e5m2), PUBLISHED_ATTENTION["Qwen3-8B"])


def decoding_fp8(make):
    cases.paged_attention(make(torch.bfloat16, 132, torch.float8_e4m3fn), Heads(32, 8, 128), [1], [])


def published_rows(make):
    """The kernels beside attention that every model has, at the least and greatest widths and vocabularies."""
    kernels = make(torch.bfloat16, 132)
    for width in (1024, 2880, 5376, 7168):
        cases.add_rms_norm(kernels, 1, width, adding=True)
    cases.gated_silu(kernels, 1, 25600)
    cases.gated_gelu(kernels, 1, 21504, "tanh")
    cases.scale(kernels, 1, 5376)
    for vocabulary in (73448, 262208):
        cases.sample(kernels, *cases.varied_draws(1, vocabulary))
    for layout, rows in product(("awq", "fp8_block"), (1, 32, 64, 300)):
        cases.linear(kernels, random_weight(layout, 128, 5120), rows, biased=False)
    cases.varlen_attention(kernels, Heads(16, 16, 64), [3], AttentionMask())
    cases.pool(kernels, [(0, 2)], 1024, "mean")
    operand_cases.penalize(kernels, 151936, 0)


def read_and_decode(kernels, case):
    cases.paged_attention(kernels, lengths=[20], cuts=[-1], **case)


def extreme_operands(make):
    """The layouts that need the most memory, float32, the largest heads, and sizes that are loaded one at a time."""
    half, full, odd = make(torch.float16, 132), make(torch.float32, 132), (301, 75, 512, 10, "exact")
    mix(half, QWEN3_MOE, "int8", [8192])
    mix(half, odd, None, [8192])
    mix(full, odd, None, [1])
    mix(full, odd, "q6_k", [1])
    for kernels in (half, full):
        recur(kernels, DeltaHeads(keys=1, values=2, key_size=256, value_size=256, taps=8), [64])
        adapt(kernels, 301, (75, 9), 512, [8192])
    recur(half, DeltaHeads(keys=1, values=2, key_size=3, value_size=5, taps=2), [1, 64])


def mix(kernels, shape, layout, row_counts):
    """Experts for so many rows. Nothing runs, so one expert's weights stand for all."""
    width, middle, count, top_k, gate = shape

    def packed(outputs, inputs):
        weight = random_weight(layout, outputs, inputs) if layout else DenseWeight(torch.zeros(outputs, inputs))
        return kernels.pack_experts([(weight, torch.zeros(outputs) if shape is GPT_OSS else None)], 1)

    gate_up, down = packed(2 * middle, width), packed(width, middle)
    experts = Experts(gate_up=gate_up, down=down, count=count, middle=middle, top_k=top_k, gate=gate)
    for rows in row_counts:
        x, logits = (torch.empty(rows, columns, dtype=kernels.dtype) for columns in (width, count))
        kernels.mix_experts(x, logits, experts, x)


def recur(kernels, heads, row_counts):
    rule, step = operand_cases.delta_rule(kernels, heads), operand_cases.state_step(kernels, [[0] * 6])
    for rows in row_counts:
        x = torch.empty(rows, heads.projected_width, dtype=kernels.dtype)
        kernels.gated_delta(x, rule, step, kernels.new_states(1, heads, 1)[0], x)


def adapt(kernels, inputs, sections, rank, row_counts):
    for rows in row_counts:
        x, out = (torch.empty(rows, columns, dtype=kernels.dtype) for columns in (inputs, sum(sections)))
        kernels.add_lora(x, kernels.new_lora(8, inputs, sections, rank), cases.ints(kernels, [0] * rows), out)


def attend(kernels, heads, options=cases.PLAIN, *, prompt=True):
    """Attention alone, for one row and then for a prompt's."""
    cache, ints = kernels.new_cache(1, heads, 1)[0], torch.zeros(1, 4, dtype=torch.int32)
    for rows in (1, 20) if prompt else (1,):
        qkv, out = (cases.empty(kernels, rows, width) for width in (heads.qkv_width, heads.queries * heads.size))
        kernels.paged_attention(qkv, Step(*[ints] * 6), cache, options, out)


def unpacks_in_registers(ptx):
    """Returns whether, from the arrival of a product's loads to its tensor cores, nothing is loaded or exchanged."""
    unpacking = ptx[ptx.index("cp.async.wait_group") : max(ptx.rfind("mma.sync"), ptx.rfind("wgmma.mma_async"))]
    return not any(instruction in unpacking for instruction in ("st.shared", "stmatrix", "shfl", "ld.global"))


def registers_and_spills(cubin):
    """Returns a thread's registers, and the bytes of its stack, where those that don't fit go."""
    with NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "spilled_bytes": stack}


def main():
    compiled = {}

    def compile_instead(kernel, grid):
        def launch(*args, **options):
            binary = kernel.warmup(*args, grid=grid, **options)
            compiled[binary.hash] = binary

        return launch

    triton.runtime.driver.set_active(AbsentCard())
    JITFunction.__getitem__ = compile_instead
    sets = (usual, wide_heads, every_size, every_layout, decoding_operands, published_operands, extreme_operands)
    sets += (published_attention, published_fp8, decoding_fp8, published_rows)
    launches = {one.__name__: one for one in sets}[sys.argv[2]]
    launches(
        lambda dtype, processors, cache_dtype=None: GpuKernels(
            torch.device("cpu"), dtype, GpuProperties(processors, int(sys.argv[1]) // 10), cache_dtype
        )
    )
    for binary in compiled.values():
        sizes = {"cubin_bytes": len(binary.asm["cubin"]), "shared_bytes": binary.metadata.shared}
        facts = {"name": binary.name, "constants": str([*binary.src.constants.values()])}
        sizes |= registers_and_spills(binary.asm["cubin"])
        packed = binary.name == "grouped_product" and "fma.rn.bf16x2" in binary.asm["ptx"]
        if packed or binary.name == "fused_product":
            facts["unpacks_in_registers"] = unpacks_in_registers(binary.asm["ptx"])
        print(json.dumps({**facts, "uses_tensor_cores": "mma" in binary.asm["ptx"], **sizes}))
    return list(compiled.values())


if __name__ == "__main__":
    main()
