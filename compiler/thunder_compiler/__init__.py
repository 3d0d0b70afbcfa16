"""The trace compiler behind thunder-magic. All of it is private; use `thunder_magic`."""
