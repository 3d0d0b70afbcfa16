"""The three traces while they grow, and what the call has read and written so far."""
