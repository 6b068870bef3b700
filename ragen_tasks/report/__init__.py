"""What becomes of a run: entries that anyone can replay, the leaderboard, and the viewer for episodes."""
