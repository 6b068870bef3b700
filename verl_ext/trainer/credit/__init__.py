"""Which episodes are trained on, and with what advantages."""
