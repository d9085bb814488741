# Written by `python -m dashboards` from alerts.py.
groups:
- name: forerun
  rules:
  - alert: ForerunAcceptanceCollapsed
    expr: sum by (model_name) (rate(forerun:spec_decode_num_accepted_tokens_total[10m])) / sum by (model_name) (rate(forerun:spec_decode_num_draft_tokens_total[10m]))
      < 0.5 * sum by (model_name) (rate(forerun:spec_decode_num_accepted_tokens_total[6h] offset 10m)) / sum by (model_name)
      (rate(forerun:spec_decode_num_draft_tokens_total[6h] offset 10m)) and sum by (model_name) (rate(forerun:spec_decode_num_draft_tokens_total[10m]))
      > 1
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Acceptance for {{ $labels.model_name }} is {{ $value | humanizePercentage }}, under half its usual rate.
  - alert: ForerunSpeculationCostsTime
    expr: avg_over_time(forerun:spec_decode_speedup[5m]) < 0.95 and rate(forerun:generation_tokens_total[5m]) > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Replica {{ $labels.replica }} runs at {{ $value | humanizePercentage }} of plain decoding's speed.
  - alert: ForerunQueueGrowing
    expr: (sum by (model_name) (avg_over_time(forerun:num_requests_waiting[2m])) > 10 and sum by (model_name) (avg_over_time(forerun:num_requests_waiting[2m]))
      > sum by (model_name) (avg_over_time(forerun:num_requests_waiting[2m] offset 5m))) or sum by (model_name) (rate(forerun:requests_refused_total{reason="queue_full"}[2m]))
      > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: The queue for {{ $labels.model_name }} has been growing or full for ten minutes.
  - alert: ForerunReplicaFlapping
    expr: count by (model_name) (last_over_time(forerun:replica_start_time_seconds[30m])) - max_over_time(count by (model_name)
      (forerun:replica_start_time_seconds)[30m:30s]) >= 3 and count by (model_name) (last_over_time(forerun:replica_start_time_seconds[30m])
      > time() - 30 * 60 unless last_over_time(forerun:replica_start_time_seconds[1m])) >= 2
    for: 2m
    labels:
      severity: warning
    annotations:
      summary: '{{ $value }} replicas of {{ $labels.model_name }} were replaced in half an hour.'
