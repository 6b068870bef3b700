task: eager_compact
extends: memory_easy_compact
memory_args: {reserve: 600}
