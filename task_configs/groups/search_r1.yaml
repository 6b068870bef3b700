# The seven sets of Search-R1 under its protocol, each with the same weight.
# It needs env.corpus, or a URL as env.retriever.
group: search_r1
task:
  - search_r1_nq
  - search_r1_triviaqa
  - search_r1_popqa
  - search_r1_hotpotqa
  - search_r1_2wiki
  - search_r1_musique
  - search_r1_bamboogle
aggregate_metric_list:
  - {metric: em, weight_by_size: false}
  - {metric: f1, weight_by_size: false}
metadata:
  version: 1
