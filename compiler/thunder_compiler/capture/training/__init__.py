"""Records the backward of a call, once the call has ended."""
