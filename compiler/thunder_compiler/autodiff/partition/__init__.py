"""Decides what the forward saves and what the backward computes again, and splits the two."""
