# ragen_webshop on instructions that people wrote: 13 in the small catalogue, 500 in the full one.
task: ragen_webshop_human
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_webshop
version: 2

instances: test
env: {goals: human}
train_goals: templated  # the small catalogue has no other human ones
