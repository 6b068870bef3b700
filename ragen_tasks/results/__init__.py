"""Reading finished runs, and their statistics."""
