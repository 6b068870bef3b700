# A search returns one passage, so episodes have less than half the tokens.
task: search_one
extends: search.yaml
env: {top_k: 1}
