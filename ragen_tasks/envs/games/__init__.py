"""What every game shares: turns of several actions over a Gymnasium environment."""
