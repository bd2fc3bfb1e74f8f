"""Builds the CPU kernels as another CPU would have them, tests that build here, and prints its code for that CPU.

The vector width and the instructions that the kernels ask for follow from the features alone, and LLVM can run any
width on this machine.
"""

import sys
from pathlib import Path
from unittest import mock

import pytest
from llvmlite import binding
from numba.core.registry import cpu_target

TARGETS = {
    "x86-64": ("x86_64-unknown-linux-gnu", "x86-64", "+sse2"),
    "avx512": ("x86_64-unknown-linux-gnu", "skylake-avx512", "+sse2,+f16c,+avx512f"),
    "neon": ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+fp-armv8"),
}


def main(name, assembly):
    triple, cpu, features = TARGETS[name]
    cpu_target.target_context.codegen()  # made now, so that it keeps the features that this machine really has
    with mock.patch("numba.config.CPU_FEATURES", features):
        from engine.kernels.cpu.vectors import compiled
    from engine.kernels.cpu import program

    program._run = compiled(program._run.py_func)  # kept apart from its caller, whose code only x86 takes
    program.compile_interpreter()
    (code,) = program._run.inspect_llvm().values()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine, module = binding.Target.from_triple(triple).create_target_machine(cpu), binding.parse_assembly(code)
    module.triple, module.data_layout = triple, str(machine.target_data)
    Path(assembly).write_text(machine.emit_assembly(module))
    tests = map(str, Path(__file__).parent.glob("test_cpu*.py"))
    return 0 if name == "neon" else pytest.main(["-q", "-p", "no:django", "-p", "no:cacheprovider", *tests])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
