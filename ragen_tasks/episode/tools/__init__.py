"""The tools that a user adds to a task: Python functions and classes, and MCP servers."""
