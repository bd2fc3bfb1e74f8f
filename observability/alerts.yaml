# Prometheus's alert rules for the service. They expect its scrape job to be named `inference`.
groups:
  - name: inference
    rules:
      - alert: InferenceUnreachable
        expr: max(up{job="inference"}) == 0 or absent(up{job="inference"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus can't read /metrics. The service or its database is down, or the key is no longer valid.

      - alert: InferenceModelDown
        expr: >-
          max by (model) (inference_replicas{state="ready"}) == 0
          and max by (model) (inference_replicas_wanted) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has had no ready replica for 15 minutes."

      - alert: InferenceReplicaFailing
        expr: max by (model) (inference_replicas{state="failed"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.model }} can't load, or keeps crashing. The console's Models page says why."

      - alert: InferenceRequestsFailing
        expr: >-
          sum by (model) (rate(inference_requests_total{status="failed"}[5m]))
          / sum by (model) (rate(inference_requests_total{status=~"completed|failed"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 5% of the requests to {{ or $labels.model \"the service\" }} fail by its fault."

      - alert: InferenceQueueFull
        expr: sum by (model) (rate(inference_api_errors_total{code="queue_full", model!=""}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps refusing requests because its queue is full. Add a replica."

      - alert: InferenceSlowFirstToken
        expr: histogram_quantile(0.95, sum by (model, le) (rate(inference_first_token_seconds_bucket[10m]))) > 25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty to {{ $labels.model }} waits over 25 s for its first token."
