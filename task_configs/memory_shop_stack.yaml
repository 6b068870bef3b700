# Goals of the synthetic shop that need browsing, in a context that holds few pages.
task: memory_shop_stack
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_webshop_mini
version: 2

browsing: true
memory: stack
show_room: true
max_turns: 40
max_actions_per_turn: 1
max_tokens: 256
max_context_tokens: 3072

rollouts: 1
temperature: 0
