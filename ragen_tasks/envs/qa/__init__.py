"""Question answering, with search as its tool."""
