"""Errors, limits and checks on plain values. Everything else may import it."""
