# Short episodes, on which a new model first learns to copy names.
task: search_easy
extends: search_one.yaml
env: {hops: [1, 2, 2, 3], dead_end_rate: 0}
