"""Collectives and DTensors in a capture."""
