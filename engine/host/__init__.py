"""What this process has of the machine: cores, memory and a GPU driver. Needs no torch."""
