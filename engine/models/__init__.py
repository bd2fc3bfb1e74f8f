"""The decoder that every family shares, the parts that its layers are made of, and the vision towers."""
