"""The batch engine, and `solve` and `solve_batch` on top of it."""
