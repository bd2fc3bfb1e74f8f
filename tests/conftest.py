import os

# The tests use the CPU even beside a GPU. Triton reads its switch when first imported, which transformers may do.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"
