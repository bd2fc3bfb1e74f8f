"""The Transformers backend: transformers' decoder layers, run on a step's packed rows with our attention and products.

Whatever such a layer does between rows, other than through attention or a state that we know of, would be wrong here
without any error. So `attention.py` refuses what it doesn't know, and `probe.py` tries each model as it loads.
"""
