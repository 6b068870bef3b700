"""The kinds of task that are games: the settings, instances and baselines of each."""
