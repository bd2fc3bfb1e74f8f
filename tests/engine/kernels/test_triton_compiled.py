"""The Triton kernels, compiled for each card with no GPU at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.kernels.interpreting import MARKS

pytestmark = MARKS

SHARED_KIB = {80: 99, 86: 99, 89: 99, 90: 227}  # an A100 has 163, but gets the tiles of its generation's smaller cards
PRODUCTS = {"attend", "attend_varlen", "fused_product"}
KERNELS = PRODUCTS | {"merge_shares", "rope_and_store", "add_norm", "gated", "activate", "pool", "sample", "dequantize"}
KERNELS |= {"plan_shares", "penalize"}
OPERAND_KERNELS = {"route", "reorder", "grouped_product", "combine", "shrink", "expand", "scale", "multiply"}
OPERAND_KERNELS |= {"convolve", "advance_states", "gated_norm"}


def compiled_within_shared_memory(capability, launches):
    script = [sys.executable, "-m", "tests.engine.kernels.compile_for_gpu", str(capability), launches]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(script, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    assert all(kernel["cubin_bytes"] > 0 for kernel in compiled)
    assert [kernel for kernel in compiled if kernel["shared_bytes"] > SHARED_KIB[capability] * 1024] == []
    return compiled


@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.long)])
def test_every_kernel_compiles_in_bfloat16_within_the_cards_shared_memory(capability):
    compiled = compiled_within_shared_memory(capability, "usual")
    assert {kernel["name"] for kernel in compiled} == KERNELS
    for kernel in compiled:
        assert kernel["uses_tensor_cores"] == (kernel["name"] in PRODUCTS), kernel
        assert kernel.get("unpacks_in_registers", True), kernel


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
def test_every_layout_is_unpacked_in_registers(capability):
    assert all(kernel["unpacks_in_registers"] for kernel in compiled_within_shared_memory(capability, "every_layout"))


@pytest.mark.parametrize("capability", [89, 90])
def test_wide_heads_and_large_groups_fit_in_shared_memory(capability):
    compiled = compiled_within_shared_memory(capability, "wide_heads")
    assert {kernel["uses_tensor_cores"] for kernel in compiled if kernel["name"] == "attend"} == {True}


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_head_size_and_dtype_fits_in_shared_memory(capability):
    assert {kernel["name"] for kernel in compiled_within_shared_memory(capability, "every_size")} == KERNELS


def assert_quick(compiled):
    assert [kernel for kernel in compiled if kernel["spilled_bytes"]] == []
    assert [kernel for kernel in compiled if not kernel.get("unpacks_in_registers", True)] == []
    products = [kernel for kernel in compiled if kernel["name"] in ("grouped_product", "shrink", "expand")]
    assert all(kernel["uses_tensor_cores"] for kernel in products)


def test_experts_states_and_adapters_compile_for_decoding_with_no_spills():
    compiled = compiled_within_shared_memory(86, "decoding_operands")
    assert {kernel["name"] for kernel in compiled} == OPERAND_KERNELS - {"reorder", "scale", "multiply"}
    assert_quick(compiled)


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_published_families_shapes_fit_each_card_with_no_spills(capability):
    compiled = compiled_within_shared_memory(capability, "published_operands")
    assert {kernel["name"] for kernel in compiled} >= OPERAND_KERNELS
    assert_quick(compiled)


@pytest.mark.long
@pytest.mark.parametrize("capability", [86, 90])
def test_experts_states_and_adapters_fit_in_shared_memory_at_their_limits(capability):
    assert compiled_within_shared_memory(capability, "extreme_operands")


def test_an_fp8_cache_compiles_for_a_card_that_has_no_fp8():
    assert_quick(compiled_within_shared_memory(86, "decoding_fp8"))


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize("launches", ["published_attention", "published_fp8", "published_rows"])
def test_attention_and_the_kernels_beside_it_fit_each_card_with_no_spills(capability, launches):
    assert_quick(compiled_within_shared_memory(capability, launches))
