"""Gradients, hessians and row samples. `computer` runs the kernels of the other modules."""
