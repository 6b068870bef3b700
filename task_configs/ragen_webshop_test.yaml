# ragen_webshop on WebShop's own test split of 500 goals.
task: ragen_webshop_test
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_webshop
version: 2

instances: test
