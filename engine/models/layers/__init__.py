"""The parts that a decoder's layer is made of (a mixer, an MLP and norms), and the loader that towers use too.

A part is a class whose constructor takes a `Loader` and a `LayerSpec`, and loads its own tensors. That constructor is
the only description of them: run against a `ShapeSource`, it lists their names and shapes. So that sizing a model stays
quick, only `device_source.py` imports torch.

A part computes only through the kernel interface, into buffers that already exist, so that a step can be captured.
"""
