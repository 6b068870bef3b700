"""Ways to compute the pop mask. Each takes and returns tensors of shape (tokens, heads, width)."""
