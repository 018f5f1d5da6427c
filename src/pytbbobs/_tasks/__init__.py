"""Task groups, parallel_for, the executor, and C functions as bodies."""
