"""Our CPU kernels, in Numba with explicit LLVM vectors.

Weights stay as they are stored and widen to float32 in registers; everything else is float32. Each output has one fixed
order of summation, whatever else is in the step and however many threads run it. That is why an answer is the same
alone or in a batch, so nothing here may use fast-math or split a sum by the size of the batch.

A kernel takes its arguments as `op`, an array of 64-bit words, in the order in which `kernels.py` emits them.
"""
