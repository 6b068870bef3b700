task: joined_stack
extends: joined_full.yaml
memory: repeating.py:Stack
