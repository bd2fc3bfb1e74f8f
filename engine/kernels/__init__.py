"""The few operations that models are made of: `interface.py` defines them, and each device implements them."""
