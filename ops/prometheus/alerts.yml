# The scrape job must be named `gavel`. alerts.test.yml shows when each rule fires and when it does not.
groups:
  - name: gavel
    rules:
      - alert: GavelDown
        expr: absent(gavel_ready{job="gavel"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready.

      - alert: GavelReplicaUnreachable
        expr: up{job="gavel"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: it is down, or refuses the key."

      - alert: GavelReplicaNotReady
        expr: gavel_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no backend; `gavel status` gives the cause."

      - alert: GavelBackendRestarting
        expr: sum by (instance) (increase(gavel_restarts_total{cause!="operator"}[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing its backend; `gavel status` gives the causes."

      - alert: GavelOutOfMemory
        expr: increase(gavel_restarts_total{cause="oom"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ran out of memory; give it more, or lower --max-tokens."

      - alert: GavelFailingRequests
        expr: >-
          sum(rate(gavel_requests_total{route=~"/v1/(systemone|decisions|features).*|/decide.*", code=~"5.."}[5m]))
          / sum(rate(gavel_requests_total{route=~"/v1/(systemone|decisions|features).*|/decide.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of decisions fail."

      - alert: GavelQueueFilling
        expr: (gavel_queue_waiting + gavel_queue_running) / gavel_queue_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is close to refusing requests; add a replica."

      - alert: GavelLongWaits
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(gavel_request_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, one request in twenty waits over 10 s for its turn."

      - alert: GavelShedding
        expr: >-
          sum by (instance) (rate(gavel_shed_total[5m]))
          / sum by (instance) (rate(gavel_requests_total{route=~"/v1/(systemone|decisions|features).*|/decide.*"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is too busy for {{ $value | humanizePercentage }} of decisions; add a replica."

      - alert: GavelCallersHangingUp
        expr: >-
          sum by (instance) (rate(gavel_requests_total{route=~"/v1/(systemone|decisions|features).*|/decide.*", code="499"}[5m]))
          / sum by (instance) (rate(gavel_requests_total{route=~"/v1/(systemone|decisions|features).*|/decide.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, {{ $value | humanizePercentage }} of callers hang up before their answer."

      - alert: GavelModelsDiffer
        expr: max(count by (name) (count by (name, fingerprint) (gavel_served_info))) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Replicas serve different models, so an answer depends on which one is asked.

      # A head expects about 5% of its texts to be unfamiliar, and that figure is a few points out when its labels
      # are few. Chance does not add 15 points over 100 answers. In six hours even a quiet server gives that many.
      - alert: GavelUnfamiliarTexts
        expr: >-
          sum by (head, question) (increase(gavel_fitted_unfamiliar_total[6h]))
          / (sum by (head, question) (increase(gavel_fitted_answers_total[6h])) >= 100)
          > max by (head, question) (gavel_fitted_expected_unfamiliar_share) + 0.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the texts for {{ $labels.question }} are unlike the labels of
            {{ $labels.head }}; label some with `gavel pick`, and fit it again.

      - alert: GavelDecisionLogDropping
        expr: increase(gavel_decision_log_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops lines of its decision log; its disk is full or too slow."
