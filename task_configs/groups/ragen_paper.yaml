# The RAGEN benchmark with the paper's limits.
group: ragen_paper
task:
  - ragen_bandit_paper
  - ragen_sokoban_paper
  - ragen_frozenlake_paper
  - ragen_webshop_paper
aggregate_metric_list:
  - {metric: success_rate, weight_by_size: false}
  - {metric: success_floor, weight_by_size: false}
  - {metric: success_ceiling, weight_by_size: false}
metadata:
  version: 2
