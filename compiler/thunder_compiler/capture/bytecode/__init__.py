"""Rewritten bytecode, and the frames that run it."""
