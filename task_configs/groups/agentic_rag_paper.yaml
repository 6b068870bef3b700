# The seven sets of AgenticRAG-R1 under the paper's protocol, each with the same weight.
# It needs env.corpus, or a URL as env.retriever.
group: agentic_rag_paper
task:
  - agentic_rag_2wiki_paper
  - agentic_rag_hotpotqa_paper
  - agentic_rag_musique_paper
  - agentic_rag_bamboogle_paper
  - agentic_rag_nq_paper
  - agentic_rag_triviaqa_paper
  - agentic_rag_frames_paper
aggregate_metric_list:
  - {metric: f1, weight_by_size: false}
  - {metric: em, weight_by_size: false}
metadata:
  version: 1
