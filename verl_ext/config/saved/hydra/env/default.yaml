# @package _global_
# Hydra saves a run's config without its callbacks. This takes the place of an empty file of Hydra's when such a config
# is started again, so that it too is checked, and stays on this machine.

hydra:
  callbacks:
    verl_ext:
      _target_: verl_ext.trainer.launch.Launch
