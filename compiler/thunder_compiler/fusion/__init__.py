"""Regions of primitives and their loop nests, shared by the code generators."""
