"""Differential testing: random valid kernels, compared with the interpreter."""
