# Prometheus alert rules. The thresholds are starting points; set them from your own objective.
groups:
  - name: callwright
    rules:
      - alert: CallwrightNoReplica
        expr: absent(callwright_cache_capacity_tokens)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No replica has a model loaded}
      - alert: CallwrightErrors
        expr: >-
          sum(rate(callwright_requests_total{status=~"5.."}[5m]))
          / sum(rate(callwright_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail}
      - alert: CallwrightStalled
        expr: >-
          callwright_running_requests > 0
          and rate(callwright_output_tokens_total[5m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: A replica has requests running and makes no tokens}
      - alert: CallwrightOverloaded
        expr: sum by (key) (rate(callwright_key_requests_total{status="429"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: A client keeps finding the queue full}
      - alert: CallwrightSlowQueue
        expr: histogram_quantile(0.95, sum by (le) (rate(callwright_queue_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests wait over 5 s to start. Add replicas}
      - alert: CallwrightSlowTokens
        expr: histogram_quantile(0.95, sum by (le) (rate(callwright_token_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Tokens take over 100 ms each}
      - alert: CallwrightCacheMisses
        expr: >-
          sum(rate(callwright_cached_tokens_total[15m]))
          / sum(rate(callwright_prompt_tokens_total[15m])) < 0.5
          and sum(rate(callwright_evictions_total[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: Most prompt tokens miss the cache. See --host-cache-mib}
      - alert: CallwrightFailedToolCalls
        expr: >-
          sum(rate(callwright_tool_calls_total{outcome="failed"}[15m]))
          / sum(rate(callwright_tool_calls_total[15m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Over 1% of tool calls fail}
