# The RAGEN benchmark with one rollout an instance.
group: ragen_quick
task:
  - ragen_bandit
  - ragen_sokoban
  - ragen_frozenlake
  - ragen_webshop
rollouts: 1
aggregate_metric_list:
  - {metric: success_rate, weight_by_size: false}
  - {metric: success_floor, weight_by_size: false}
  - {metric: success_ceiling, weight_by_size: false}
metadata:
  version: 2
