"""Jitted functions, their caches, and the record of each compilation."""
