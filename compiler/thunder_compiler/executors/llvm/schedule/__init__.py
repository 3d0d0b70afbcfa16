"""The schedule decides in which order, in which lanes and on which threads a nest runs."""
