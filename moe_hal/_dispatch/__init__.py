"""Finds backends and platforms, and chooses the kernel for a call."""
