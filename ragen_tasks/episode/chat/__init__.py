"""Between messages and a model's tokens: chat templates, reasoning and function calls."""
