"""Inspecting a fitted model of any kind: its description, its trees, plots and an HTML report."""
