"""Python's protocols, carried out step by step so that each step is guarded or observed."""
