"""How close the engine comes to what a CPU can do, and what its options gain or cost."""
