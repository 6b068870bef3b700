# The seven sets of AgenticRAG-R1, each with the same weight. It needs env.corpus, or a URL as env.retriever.
group: agentic_rag
task:
  - agentic_rag_2wiki
  - agentic_rag_hotpotqa
  - agentic_rag_musique
  - agentic_rag_bamboogle
  - agentic_rag_nq
  - agentic_rag_triviaqa
  - agentic_rag_frames
aggregate_metric_list:
  - {metric: f1, weight_by_size: false}
  - {metric: em, weight_by_size: false}
metadata:
  version: 3
