"""Leaf values. `fitter` runs the kernels of the other modules."""
