# ragen_webshop in a small made-up shop, which needs no download.
task: ragen_webshop_mini
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_webshop
version: 2

instances: test
validation_size: 64
env: {catalogue: mini}
