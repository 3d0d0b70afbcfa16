"""Calls into torch, and the operators beneath them, become operations of the computation."""
