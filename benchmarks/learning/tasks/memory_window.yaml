# Three searches are the most that fit beside eight questions.
task: memory_window
extends: memory_stack.yaml
history: 3
