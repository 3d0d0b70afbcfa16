"""Passes: each takes a trace and gives a new one."""
