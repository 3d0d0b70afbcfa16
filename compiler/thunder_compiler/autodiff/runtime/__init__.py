"""Joins a compiled forward and backward to `torch.autograd` in each call."""
