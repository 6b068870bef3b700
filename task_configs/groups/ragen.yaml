# The RAGEN benchmark.
group: ragen
task:
  - ragen_bandit
  - ragen_sokoban
  - ragen_frozenlake
  - ragen_webshop
aggregate_metric_list:
  - {metric: success_rate, weight_by_size: false}
  - {metric: success_floor, weight_by_size: false}
  - {metric: success_ceiling, weight_by_size: false}
metadata:
  version: 2
