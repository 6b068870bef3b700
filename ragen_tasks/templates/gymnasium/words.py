"""What the model reads in place of the environment's numbers."""


def describe(observation: tuple[int, int, int]) -> str:
    """Add a parameter `info` or `env` to get those too."""
    total, dealer, has_usable_ace = observation
    hand = "soft" if has_usable_ace else "hard"
    return f"You hold a {hand} {total}. The dealer shows {'an ace' if dealer == 1 else dealer}."
