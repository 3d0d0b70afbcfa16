"""The library holds the hand-scheduled routines, which are compiled once for all sizes."""
