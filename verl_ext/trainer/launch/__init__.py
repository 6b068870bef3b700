"""What happens between composing the config and starting Ray. Saved Hydra configs name `Launch` by this path."""

from verl_ext.trainer.launch.callback import Launch as Launch
