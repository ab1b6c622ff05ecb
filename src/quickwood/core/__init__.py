"""Utilities shared by every layer: errors, validation, limits, timing and execution."""
