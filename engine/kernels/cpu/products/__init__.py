"""Linear layers on a CPU: how each type of weight is packed into panels, and the products that read them."""
