"""Support for compiled code: decorators, the disk cache, spans, structs, SIMD and a thread pool.

This is the only package that imports Numba or llvmlite.
"""
