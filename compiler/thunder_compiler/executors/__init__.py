"""Executors claim operations and run them."""
