# Errors leave out what callers cause, such as an unknown id. Latency leaves out exports and rankings.
groups:
  - name: gnnserve
    rules:
      - alert: GnnServeDown
        expr: up{job="gnnserve"} == 0 or absent(up{job="gnnserve"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: gnnserve cannot be scraped

      - alert: GnnServeNotServing
        expr: gnnserve_serving == 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: gnnserve has been warming up for 15 minutes

      - alert: GnnServeErrors
        expr: |
          sum by (instance) (rate(gnnserve_request_duration_seconds_count{code=~"INTERNAL|DEADLINE_EXCEEDED"}[5m]))
            / sum by (instance) (rate(gnnserve_request_duration_seconds_count[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail or time out"

      - alert: GnnServeSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (
            rate(gnnserve_request_duration_seconds_bucket{method=~"Predict|PredictEdges|ScoreLinks|ModelInfer",code="OK"}[5m])
          )) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The 99th percentile of latency is over 250 ms

      - alert: GnnServeOverloaded
        expr: |
          sum by (instance) (rate(gnnserve_request_duration_seconds_count{code="RESOURCE_EXHAUSTED"}[2m]))
            / sum by (instance) (rate(gnnserve_request_duration_seconds_count[2m])) > 0.01
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls are refused for lack of capacity"

      - alert: GnnServeUpdatesFail
        expr: |
          sum by (instance) (rate(gnnserve_request_duration_seconds_count{method="Update",code="UNAVAILABLE"}[2m])) > 0
            and on (instance) min_over_time(gnnserve_serving[3m]) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Changes cannot be written to the log

      - alert: GnnServeLagging
        expr: gnnserve_lag_seconds > 30 and on (instance) gnnserve_serving == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "A replica's answers may be {{ $value | humanizeDuration }} old"

      - alert: GnnServeChoreFailed
        expr: sum by (instance, chore) (increase(gnnserve_chores_total{result="failed"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "A {{ $labels.chore }} failed. The server's log has the cause"

      - alert: GnnServeWrongAnswer
        expr: sum by (instance) (increase(gnnserve_audits_total{result="mismatch"}[1h])) > 0
        labels:
          severity: critical
        annotations:
          summary: An audit found a wrong answer, and the server has moved to a slower plan
