"""Kernel sources, compiled on first use."""
