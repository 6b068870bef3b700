"""Random, open-loop and optimal play, from a table of moves or by sampling."""
