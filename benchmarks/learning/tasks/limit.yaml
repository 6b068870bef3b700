# Two hops fit in the context as they are. Three do not, unless the agent sums up its findings.
task: limit
extends: search_one.yaml
env: {hops: [2, 3], dead_end_rate: 0}
max_context_tokens: 114
