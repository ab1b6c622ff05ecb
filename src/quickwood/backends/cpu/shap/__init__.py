"""TreeSHAP on the CPU. `solver.TreeShapSolver` is the entry point."""
