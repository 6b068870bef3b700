"""Static pages: the report of some runs, and the leaderboard's site."""
