# promtool test rules tests/dashboards/alerts.yml
rule_files:
  - ../../dashboards/prometheus/rules.yml
evaluation_interval: 1m

tests:
  - name: acceptance falls from 80% to 10%
    interval: 1m
    input_series:
      - series: 'forerun:spec_decode_num_draft_tokens_total{model_name="m", replica="a"}'
        values: 0+1000x100
      - series: 'forerun:spec_decode_num_accepted_tokens_total{model_name="m", replica="a"}'
        values: 0+800x60 48100+100x39
    alert_rule_test:
      - {alertname: ForerunAcceptanceCollapsed, eval_time: 60m, exp_alerts: []}
      - {alertname: ForerunAcceptanceCollapsed, eval_time: 70m, exp_alerts: []}
      - alertname: ForerunAcceptanceCollapsed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: Acceptance for m is 10%, under half its usual rate.

  - name: acceptance was always low, or falls by a third, or falls on a few probes
    interval: 1m
    input_series:
      - series: 'forerun:spec_decode_num_draft_tokens_total{model_name="low", replica="a"}'
        values: 0+1000x100
      - series: 'forerun:spec_decode_num_accepted_tokens_total{model_name="low", replica="a"}'
        values: 0+100x100
      - series: 'forerun:spec_decode_num_draft_tokens_total{model_name="third", replica="a"}'
        values: 0+1000x100
      - series: 'forerun:spec_decode_num_accepted_tokens_total{model_name="third", replica="a"}'
        values: 0+900x60 54600+600x39
      - series: 'forerun:spec_decode_num_draft_tokens_total{model_name="probes", replica="a"}'
        values: 0+1000x60 60010+10x39
      - series: 'forerun:spec_decode_num_accepted_tokens_total{model_name="probes", replica="a"}'
        values: 0+800x60 48000x39
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 100m, exp_samples: []}

  - name: one replica of two is slower than plain decoding, and misses a scrape
    interval: 1m
    input_series:
      - series: 'forerun:spec_decode_speedup{model_name="m", replica="a"}'
        values: 0.8x6 stale 0.8x20
      - series: 'forerun:generation_tokens_total{model_name="m", replica="a"}'
        values: 0+600x6 stale 4800+600x20
      - series: 'forerun:spec_decode_speedup{model_name="m", replica="b"}'
        values: 2x28
      - series: 'forerun:generation_tokens_total{model_name="m", replica="b"}'
        values: 0+600x28
    alert_rule_test:
      - {alertname: ForerunSpeculationCostsTime, eval_time: 9m, exp_alerts: []}
      - alertname: ForerunSpeculationCostsTime
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m, replica: a}
            exp_annotations:
              summary: Replica a runs at 80% of plain decoding's speed.

  - name: a replica is idle, or loses 3%, or loses for four minutes
    interval: 1m
    input_series:
      - series: 'forerun:spec_decode_speedup{model_name="m", replica="idle"}'
        values: 0.8x30
      - series: 'forerun:generation_tokens_total{model_name="m", replica="idle"}'
        values: 600x30
      - series: 'forerun:spec_decode_speedup{model_name="m", replica="even"}'
        values: 0.97x30
      - series: 'forerun:generation_tokens_total{model_name="m", replica="even"}'
        values: 0+600x30
      - series: 'forerun:spec_decode_speedup{model_name="m", replica="brief"}'
        values: 1x9 0.5x3 1x16
      - series: 'forerun:generation_tokens_total{model_name="m", replica="brief"}'
        values: 0+600x30
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 30m, exp_samples: []}

  - name: the queue grows over two replicas, then drains
    interval: 1m
    input_series:
      - series: 'forerun:num_requests_waiting{model_name="m", replica="a"}'
        values: 0+2x30 50-10x5 0x9
      - series: 'forerun:num_requests_waiting{model_name="m", replica="b"}'
        values: 0+2x30 50-10x5 0x9
    alert_rule_test:
      - {alertname: ForerunQueueGrowing, eval_time: 10m, exp_alerts: []}
      - alertname: ForerunQueueGrowing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: The queue for m has been growing or full for ten minutes.
      - {alertname: ForerunQueueGrowing, eval_time: 40m, exp_alerts: []}

  - name: the queue is full
    interval: 1m
    input_series:
      - series: 'forerun:num_requests_waiting{model_name="m", replica="a"}'
        values: 1024x30
      - series: 'forerun:requests_refused_total{model_name="m", replica="a", reason="queue_full"}'
        values: 0+50x30
    alert_rule_test:
      - {alertname: ForerunQueueGrowing, eval_time: 5m, exp_alerts: []}
      - alertname: ForerunQueueGrowing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: The queue for m has been growing or full for ten minutes.

  - name: the queue steps up and holds, or bursts, or stays short, or requests are refused as invalid
    interval: 1m
    input_series:
      - series: 'forerun:num_requests_waiting{model_name="holds", replica="a"}'
        values: 0x9 100x30
      - series: 'forerun:num_requests_waiting{model_name="bursts", replica="a"}'
        values: 0x9 500-50x10 0x19
      - series: 'forerun:num_requests_waiting{model_name="short", replica="a"}'
        values: 0+0.2x40
      - series: 'forerun:requests_refused_total{model_name="m", replica="a", reason="invalid"}'
        values: 0+50x40
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 40m, exp_samples: []}

  - name: a replica is replaced three times, beside a healthy one
    interval: 1m
    input_series:
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="healthy"}'
        values: -86400+0x90
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="a"}'
        values: -86400+0x9 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="b"}'
        values: _x11 660+0x3 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="c"}'
        values: _x16 960+0x3 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="d"}'
        values: _x21 1260+0x69
    alert_rule_test:
      - {alertname: ForerunReplicaFlapping, eval_time: 20m, exp_alerts: []}
      - alertname: ForerunReplicaFlapping
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: 3 replicas of m were replaced in half an hour.
      - {alertname: ForerunReplicaFlapping, eval_time: 60m, exp_alerts: []}

  - name: one replica scales to five and back
    interval: 1m
    input_series:
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="a"}'
        values: -86400+0x90
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="b"}'
        values: _x5 300+0x19 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="c"}'
        values: _x7 420+0x14 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="d"}'
        values: _x9 540+0x10 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="e"}'
        values: _x11 660+0x6 stale
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 70m, exp_samples: []}

  - name: a redeployment replaces four replicas
    interval: 1m
    input_series:
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="a"}'
        values: -86400+0x9 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="b"}'
        values: -86400+0x11 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="c"}'
        values: -86400+0x13 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="d"}'
        values: -86400+0x15 stale
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="e"}'
        values: _x11 660+0x79
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="f"}'
        values: _x13 780+0x77
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="g"}'
        values: _x15 900+0x75
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="h"}'
        values: _x17 1020+0x73
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 70m, exp_samples: []}

  - name: three new replicas miss some scrapes
    interval: 1m
    input_series:
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="a"}'
        values: 0x9 stale _x5 0x20
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="b"}'
        values: 0x9 stale _x5 0x20
      - series: 'forerun:replica_start_time_seconds{model_name="m", replica="c"}'
        values: 0x9 stale _x5 0x20
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 35m, exp_samples: []}
