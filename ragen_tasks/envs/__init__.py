"""The rules of the games, as Gymnasium environments whose observations and actions are text."""
