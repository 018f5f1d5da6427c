"""Arenas, their constraints and observers, and the process-wide limits."""
