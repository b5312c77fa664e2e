"""Turning a graph with symbolic dims into one of fixed shapes, which is told the true sizes as it runs."""
