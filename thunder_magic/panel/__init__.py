"""Shows reports: as live widgets in a notebook, and as text in a terminal."""
