# For `promtool test rules`. Each alert fires for a server in trouble, and for no other.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 30s

tests:
  - name: down
    interval: 30s
    input_series:
      - { series: 'up{job="gnnserve",instance="gone"}', values: 1 1 0x10 }
      - { series: 'up{job="gnnserve",instance="restarted"}', values: 1 1 0 1x10 }
    alert_rule_test:
      - { alertname: GnnServeDown, eval_time: 90s, exp_alerts: [] }
      - alertname: GnnServeDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: gnnserve, instance: gone }
            exp_annotations: { summary: gnnserve cannot be scraped }

  - name: no target at all
    alert_rule_test:
      - alertname: GnnServeDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: gnnserve }
            exp_annotations: { summary: gnnserve cannot be scraped }

  - name: not serving
    interval: 1m
    input_series:
      - { series: 'gnnserve_serving{instance="stuck"}', values: 0x20 }
      - { series: 'gnnserve_serving{instance="warmed"}', values: 0x10 1x10 }
    alert_rule_test:
      - { alertname: GnnServeNotServing, eval_time: 9m, exp_alerts: [] }
      - alertname: GnnServeNotServing
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: critical, instance: stuck }
            exp_annotations: { summary: gnnserve has been warming up for 15 minutes }

  - name: errors and overload
    interval: 30s
    input_series:
      - { series: 'gnnserve_request_duration_seconds_count{instance="failing",code="OK"}', values: 0+90x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="failing",code="INTERNAL"}', values: 0+5x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="failing",code="DEADLINE_EXCEEDED"}', values: 0+5x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="full",code="OK"}', values: 0+20x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="full",code="RESOURCE_EXHAUSTED"}', values: 0+80x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="well",code="OK"}', values: 0+900x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="well",code="NOT_FOUND"}', values: 0+500x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="well",code="INTERNAL"}', values: 0+1x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="well",code="RESOURCE_EXHAUSTED"}', values: 0+1x40 }
      - { series: 'gnnserve_request_duration_seconds_count{instance="idle",code="INTERNAL"}', values: 0x40 }
    alert_rule_test:
      - { alertname: GnnServeErrors, eval_time: 4m, exp_alerts: [] }
      - { alertname: GnnServeOverloaded, eval_time: 2m, exp_alerts: [] }
      - alertname: GnnServeErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, instance: failing }
            exp_annotations: { summary: 10% of calls fail or time out }
      - alertname: GnnServeOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: full }
            exp_annotations: { summary: 80% of calls are refused for lack of capacity }

  - name: latency
    interval: 30s
    input_series:
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="slow",method="Predict",code="OK",le="0.25"}', values: 0+95x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="slow",method="Predict",code="OK",le="1.0"}', values: 0+100x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="slow",method="Predict",code="OK",le="+Inf"}', values: 0+100x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="edges",method="PredictEdges",code="OK",le="0.25"}', values: 0+95x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="edges",method="PredictEdges",code="OK",le="1.0"}', values: 0+100x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="edges",method="PredictEdges",code="OK",le="+Inf"}', values: 0+100x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="exporting",method="Predict",code="OK",le="0.25"}', values: 0+100x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="exporting",method="Predict",code="OK",le="1.0"}', values: 0+100x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="exporting",method="Predict",code="OK",le="+Inf"}', values: 0+100x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="exporting",method="PredictAll",code="OK",le="1.0"}', values: 0+50x40 }
      - { series: 'gnnserve_request_duration_seconds_bucket{instance="exporting",method="PredictAll",code="OK",le="+Inf"}', values: 0+50x40 }
    alert_rule_test:
      - { alertname: GnnServeSlow, eval_time: 9m, exp_alerts: [] }
      - alertname: GnnServeSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: slow }
            exp_annotations: { summary: The 99th percentile of latency is over 250 ms }
          - exp_labels: { severity: warning, instance: edges }
            exp_annotations: { summary: The 99th percentile of latency is over 250 ms }

  - name: writes and chores
    interval: 30s
    input_series:
      - series: 'gnnserve_request_duration_seconds_count{instance="full",method="Update",code="UNAVAILABLE"}'
        values: 0+5x10
      - series: 'gnnserve_request_duration_seconds_count{instance="warming",method="Update",code="UNAVAILABLE"}'
        values: 0+5x10
      - { series: 'gnnserve_serving{instance="full"}', values: 1x10 }
      - { series: 'gnnserve_serving{instance="warming"}', values: 0x10 }
      - { series: 'gnnserve_chores_total{instance="full",chore="reload",result="failed"}', values: 0 0 1x8 }
      - { series: 'gnnserve_chores_total{instance="full",chore="compact",result="ok"}', values: 0+1x10 }
    alert_rule_test:
      - alertname: GnnServeUpdatesFail
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: full }
            exp_annotations: { summary: Changes cannot be written to the log }
      - alertname: GnnServeChoreFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: warning, instance: full, chore: reload }
            exp_annotations: { summary: "A reload failed. The server's log has the cause" }

  - name: lag
    interval: 30s
    input_series:
      - { series: 'gnnserve_lag_seconds{instance="cut off"}', values: 0+30x10 }
      - { series: 'gnnserve_lag_seconds{instance="catching up"}', values: 0+30x10 }
      - { series: 'gnnserve_lag_seconds{instance="blip"}', values: 1 1 1 1 1 1 1 31 61 1 1 }
      - { series: 'gnnserve_serving{instance="cut off"}', values: 1x10 }
      - { series: 'gnnserve_serving{instance="catching up"}', values: 0x10 }
      - { series: 'gnnserve_serving{instance="blip"}', values: 1x10 }
    alert_rule_test:
      - alertname: GnnServeLagging
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: warning, instance: cut off }
            exp_annotations: { summary: "A replica's answers may be 4m 0s old" }

  - name: audits
    interval: 30s
    input_series:
      - { series: 'gnnserve_audits_total{instance="wrong",result="mismatch"}', values: 0 0 1x8 }
      - { series: 'gnnserve_audits_total{instance="right",result="mismatch"}', values: 0x10 }
      - { series: 'gnnserve_audits_total{instance="right",result="match"}', values: 0+30x10 }
    alert_rule_test:
      - alertname: GnnServeWrongAnswer
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: wrong }
            exp_annotations:
              summary: An audit found a wrong answer, and the server has moved to a slower plan
