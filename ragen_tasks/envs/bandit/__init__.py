"""The two-armed bandit."""
