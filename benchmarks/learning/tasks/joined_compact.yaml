task: joined_compact
extends: joined_full.yaml
memory: repeating.py:Compact
