"""Running the code that users bring, and deciding whose error it is when that fails."""
