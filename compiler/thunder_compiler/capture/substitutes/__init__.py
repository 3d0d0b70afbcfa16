"""The functions that a capture runs its own way."""
