task: mine
class: !function ragen_tasks.harness.MultiTurnTask
format_version: 1
extends: ragen_sokoban
version: 1
env: {levels: levels.xsb, symbols: {box: B}}
prompt: short
rollouts: 2
max_turns: 3
memory: mask
history: 1
memory_args: {mark: (gone)}
system: You move boxes.
