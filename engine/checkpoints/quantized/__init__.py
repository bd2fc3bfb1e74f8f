"""Quantized safetensors checkpoints: AWQ, GPTQ, compressed-tensors and FP8.

`config` reads the `layouts` that a checkpoint uses, `matrices` finds its tensors in one of them, `unpacking` turns
those into the kernels' types, and `weights` joins the steps. Only `unpacking` imports torch.
"""
