"""The plugin for verl: with the CPU backend, the only code that imports it."""

#: What the agent loop, the trainer and the engines are registered as; config/ext/base.yaml selects them by it.
NAME = "verl_ext"

#: The `actor_rollout_ref.rollout.name` of the CPU backend's server.
TRANSFORMERS_ROLLOUT = "transformers"

# In a Ray worker `import verl` loads plugin.py, which imports the modules here. None may be half-imported by then.
import verl  # noqa: E402, F401
