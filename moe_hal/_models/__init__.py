"""Reads a model's config and one MoE layer of its checkpoint, with no framework."""
