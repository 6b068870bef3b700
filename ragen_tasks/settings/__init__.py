"""A task's keys, and how its YAMLs and overrides are layered."""
