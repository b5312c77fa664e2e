"""Compiled programs: calling them, storing them, and compiling them ahead of time."""
