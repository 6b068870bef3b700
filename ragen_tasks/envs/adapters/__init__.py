"""Other people's environments, described by a YAML."""
