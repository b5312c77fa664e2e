"""Eaves's own CPU kernels: their C++ in src/, building and loading it, and calling it from an XLA program."""
