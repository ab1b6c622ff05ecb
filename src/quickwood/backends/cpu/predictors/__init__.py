"""Prediction on the CPU. `predictor.CpuPredictor` is the entry point."""
