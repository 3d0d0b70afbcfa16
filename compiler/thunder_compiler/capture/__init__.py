"""A Python call becomes a prologue, a computation and an epilogue."""
