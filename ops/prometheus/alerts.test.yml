# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: one lost replica is a warning, and the last one is critical
    interval: 1m
    input_series:
      - series: 'gavel_ready{job="gavel", instance="a"}'
        values: 1x4 stale
      - series: 'up{job="gavel", instance="a"}'
        values: 1x4 0x30
      - series: 'gavel_ready{job="gavel", instance="b"}'
        values: 1x14 0x30
    alert_rule_test:
      - {eval_time: 7m, alertname: GavelReplicaUnreachable}
      - eval_time: 11m
        alertname: GavelReplicaUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, job: gavel}
            exp_annotations:
              summary: "a cannot be scraped: it is down, or refuses the key."
      - {eval_time: 14m, alertname: GavelDown}
      - eval_time: 18m
        alertname: GavelDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No replica is ready."
      - {eval_time: 20m, alertname: GavelReplicaNotReady}
      - eval_time: 31m
        alertname: GavelReplicaNotReady
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, job: gavel}
            exp_annotations:
              summary: "b has no backend; `gavel status` gives the cause."

  - name: three faults count, whatever their causes, and an operator's restarts do not
    interval: 1m
    input_series:
      - series: 'gavel_restarts_total{instance="a", cause="crash"}'
        values: 0x15 1 2x30
      - series: 'gavel_restarts_total{instance="a", cause="oom"}'
        values: 0x20 1x30
      - series: 'gavel_restarts_total{instance="b", cause="operator"}'
        values: 0+1x50
    alert_rule_test:
      - {eval_time: 19m, alertname: GavelBackendRestarting}
      - {eval_time: 19m, alertname: GavelOutOfMemory}
      - eval_time: 22m
        alertname: GavelBackendRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a keeps losing its backend; `gavel status` gives the causes."
      - eval_time: 22m
        alertname: GavelOutOfMemory
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: oom}
            exp_annotations:
              summary: "a ran out of memory; give it more, or lower --max-tokens."
      - {eval_time: 40m, alertname: GavelOutOfMemory}

  - name: failed decisions count, and refusals and probes do not
    interval: 1m
    input_series:
      - series: 'gavel_requests_total{route="/v1/systemone", code="200"}'
        values: 0+60x40
      - series: 'gavel_requests_total{route="/v1/systemone", code="422"}'
        values: 0+30x40
      - series: 'gavel_requests_total{route="/healthz", code="503"}'
        values: 0+60x40
      - series: 'gavel_requests_total{route="/decide/shared", code="503"}'
        values: 0x15 10+10x25
    alert_rule_test:
      - {eval_time: 15m, alertname: GavelFailingRequests}
      - eval_time: 30m
        alertname: GavelFailingRequests
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "10% of decisions fail."

  - name: a queue that stays full is reported, and a burst is not
    interval: 1m
    input_series:
      - series: 'gavel_queue_waiting{instance="a"}'
        values: 250x2 0x5 200x20
      - series: 'gavel_queue_running{instance="a"}'
        values: 6x30
      - series: 'gavel_queue_limit{instance="a"}'
        values: 256x30
    alert_rule_test:
      - {eval_time: 2m, alertname: GavelQueueFilling}
      - eval_time: 20m
        alertname: GavelQueueFilling
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a is close to refusing requests; add a replica."

  - name: long waits are reported once they last
    interval: 1m
    input_series:
      - series: 'gavel_request_wait_seconds_bucket{instance="a", le="10.0"}'
        values: 0+10x10 100x30
      - series: 'gavel_request_wait_seconds_bucket{instance="a", le="30.0"}'
        values: 0+10x40
      - series: 'gavel_request_wait_seconds_bucket{instance="a", le="+Inf"}'
        values: 0+10x40
    alert_rule_test:
      - {eval_time: 15m, alertname: GavelLongWaits}
      - eval_time: 25m
        alertname: GavelLongWaits
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "On a, one request in twenty waits over 10 s for its turn."

  - name: shedding that lasts is reported, whatever its reasons, and a stray refusal is not
    interval: 1m
    input_series:
      - series: 'gavel_requests_total{instance="a", route="/v1/systemone", code="200"}'
        values: 0+90x40
      - series: 'gavel_requests_total{instance="a", route="/v1/systemone", code="503"}'
        values: 0x2 1x12 11+10x25
      - series: 'gavel_shed_total{instance="a", reason="deadline"}'
        values: 0x2 1x12 7+6x25
      - series: 'gavel_shed_total{instance="a", reason="hang_ups"}'
        values: 0x15 4+4x25
    alert_rule_test:
      - {eval_time: 15m, alertname: GavelShedding}
      - eval_time: 30m
        alertname: GavelShedding
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a is too busy for 10% of decisions; add a replica."

  - name: callers that give up are reported, though no response fails
    interval: 1m
    input_series:
      - series: 'gavel_requests_total{instance="a", route="/v1/systemone", code="200"}'
        values: 0+80x40
      - series: 'gavel_requests_total{instance="a", route="/v1/systemone", code="499"}'
        values: 0+1x15 35+20x25
    alert_rule_test:
      - {eval_time: 15m, alertname: GavelCallersHangingUp}
      - {eval_time: 30m, alertname: GavelFailingRequests}
      - eval_time: 30m
        alertname: GavelCallersHangingUp
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "On a, 20% of callers hang up before their answer."

  - name: a rolling update may mix models, but not for ever
    interval: 1m
    input_series:
      - series: 'gavel_served_info{instance="a", fingerprint="old"}'
        values: 1x70
      - series: 'gavel_served_info{instance="b", fingerprint="new"}'
        values: 1x70
    alert_rule_test:
      - {eval_time: 30m, alertname: GavelModelsDiffer}
      - eval_time: 65m
        alertname: GavelModelsDiffer
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Replicas serve different models, so an answer depends on which one is asked."

  - name: one model at two precisions differs, and two named models do not
    interval: 1m
    input_series:
      - series: 'gavel_served_info{instance="a", fingerprint="1"}'
        values: 1x140
      - series: 'gavel_served_info{instance="b", fingerprint="1"}'
        values: 1x140
      - series: 'gavel_served_info{instance="a", name="large", fingerprint="2"}'
        values: 1x140
      - series: 'gavel_served_info{instance="b", name="large", fingerprint="3"}'
        values: _x70 1x70
    alert_rule_test:
      - {eval_time: 65m, alertname: GavelModelsDiffer}
      - eval_time: 135m
        alertname: GavelModelsDiffer
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Replicas serve different models, so an answer depends on which one is asked."

  - name: a head's unfamiliar texts count over all replicas and options, until it is replaced
    interval: 5m
    input_series:
      - series: 'gavel_fitted_answers_total{instance="a", head="team.fitted@1", question="team", answer="billing"}'
        values: 0+3x20 stale
      - series: 'gavel_fitted_answers_total{instance="a", head="team.fitted@1", question="team", answer="trade"}'
        values: 0+3x20 stale
      - series: 'gavel_fitted_answers_total{instance="b", head="team.fitted@1", question="team", answer="billing"}'
        values: 0+4x20 stale
      - series: 'gavel_fitted_unfamiliar_total{instance="a", head="team.fitted@1", question="team"}'
        values: 0+3x20 stale
      - series: 'gavel_fitted_unfamiliar_total{instance="b", head="team.fitted@1", question="team"}'
        values: 0+1x20 stale
      - series: 'gavel_fitted_expected_unfamiliar_share{instance="a", head="team.fitted@1", question="team"}'
        values: 0.05x20 stale
      - series: 'gavel_fitted_expected_unfamiliar_share{instance="b", head="team.fitted@1", question="team"}'
        values: 0.05x20 stale
    alert_rule_test:
      # There are only 90 answers so far.
      - {eval_time: 45m, alertname: GavelUnfamiliarTexts}
      - eval_time: 75m
        alertname: GavelUnfamiliarTexts
        exp_alerts:
          - exp_labels: {severity: warning, head: team.fitted@1, question: team}
            exp_annotations:
              summary: >-
                40% of the texts for team are unlike the labels of team.fitted@1; label some with `gavel pick`,
                and fit it again.
      - {eval_time: 110m, alertname: GavelUnfamiliarTexts}

  - name: each head is held to its own expected share, and one that has none is not reported
    interval: 5m
    input_series:
      - series: 'gavel_fitted_answers_total{head="few-labels", question="team", answer="billing"}'
        values: 0+100x20
      - series: 'gavel_fitted_unfamiliar_total{head="few-labels", question="team"}'
        values: 0+25x20
      - series: 'gavel_fitted_expected_unfamiliar_share{head="few-labels", question="team"}'
        values: 0.14x20
      - series: 'gavel_fitted_answers_total{head="version-1", question="mood", answer="angry"}'
        values: 0+100x20
      - series: 'gavel_fitted_unfamiliar_total{head="version-1", question="mood"}'
        values: 0x20
    alert_rule_test:
      - {eval_time: 90m, alertname: GavelUnfamiliarTexts}

  - name: one dropped line of the decision log is reported for a while
    interval: 1m
    input_series:
      - series: 'gavel_decision_log_dropped_total{instance="a"}'
        values: 0x10 1x30
    alert_rule_test:
      - {eval_time: 10m, alertname: GavelDecisionLogDropping}
      - eval_time: 12m
        alertname: GavelDecisionLogDropping
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a drops lines of its decision log; its disk is full or too slow."
      - {eval_time: 30m, alertname: GavelDecisionLogDropping}
