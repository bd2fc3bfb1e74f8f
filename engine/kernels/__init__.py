"""The few operations that a decoder is made of: `interface.py` defines them, and each device implements them."""
