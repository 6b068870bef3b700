# Plain RAG on synthetic questions: find one invented name in three passages.
task: reading
extends: agentic_rag_mini
prompt_template: "{{ passages }}\n\nQuestion: {{ question }}\nAnswer in as few words as possible."
prefill: "Answer:"
outcome: f1
env: {mode: plain_rag, hops: [1], dead_end_rate: 0, train_size: 512, validation_size: 64}
max_turns: 1
max_tokens: 10
