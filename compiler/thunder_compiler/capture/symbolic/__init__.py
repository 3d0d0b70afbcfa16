"""Puts run-time numbers back into the operations to which torch passed them as constants."""
