# promtool test rules ops/alerts.test.yml
# Each alert is quiet at one time and fires at another.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'mtc_audits_mismatched_total{job="j",region="user"}', values: 0x20 1x20 }
    alert_rule_test:
      - { alertname: MtcWrongEntries, eval_time: 19m }
      - alertname: MtcWrongEntries
        eval_time: 22m
        exp_alerts:
          - exp_labels: { severity: critical, job: j, region: user }
            exp_annotations: { summary: "Audits found entries of user that differed from the database." }
  - interval: 1m
    input_series:
      - { series: 'mtc_l2_down{instance="a"}', values: 0 1 0 0 1x5 }
    alert_rule_test:
      - { alertname: MtcRedisDown, eval_time: 2m }
      - alertname: MtcRedisDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a cannot reach Redis, so its reads go to the database." }
  - interval: 1m
    input_series:
      - { series: 'mtc_outbox_depth{instance="a",region="user"}', values: 3 3 0 4x5 }
    alert_rule_test:
      - { alertname: MtcWritesWaiting, eval_time: 2m }
      - alertname: MtcWritesWaiting
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, region: user }
            exp_annotations: { summary: "Writes of user on a have not reached Redis." }
  - interval: 1m
    input_series:
      - { series: 'mtc_l1_untrusted{instance="a"}', values: 1x10 }
      - { series: 'mtc_l2_down{instance="a"}', values: 1x4 0x5 }
    alert_rule_test:
      - { alertname: MtcNotHearingWrites, eval_time: 4m }
      - alertname: MtcNotHearingWrites
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a reaches Redis, but its heartbeats do not come back." }
  - interval: 1m
    input_series:
      - { series: 'mtc_resyncs_total{instance="a"}', values: 0x10 1x10 2+1x10 }
    alert_rule_test:
      - { alertname: MtcResyncingOften, eval_time: 20m }
      - alertname: MtcResyncingOften
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a keeps emptying its L1." }
  - interval: 1m
    input_series:
      - { series: 'mtc_stale_answers_total{job="j",region="user"}', values: 0 9x10 10+9x10 }
    alert_rule_test:
      - { alertname: MtcServingStale, eval_time: 6m }
      - alertname: MtcServingStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, region: user }
            exp_annotations: { summary: "Loads of user fail or are late, and callers get expired values." }
  - interval: 1m
    input_series:
      - { series: 'mtc_loads_over_limit_total{job="j",region="user"}', values: 0x5 6x5 }
    alert_rule_test:
      - { alertname: MtcLoadsStuck, eval_time: 5m }
      - alertname: MtcLoadsStuck
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, region: user }
            exp_annotations: { summary: "The loads of user are at their limit and do not end." }
  - interval: 1m
    input_series:
      - { series: 'mtc_l2_duration_seconds_bucket{job="j",le="0.1"}', values: 0+100x15 1590+90x20 }
      - { series: 'mtc_l2_duration_seconds_bucket{job="j",le="0.25"}', values: 0+100x36 }
      - { series: 'mtc_l2_duration_seconds_bucket{job="j",le="+Inf"}', values: 0+100x36 }
    alert_rule_test:
      - { alertname: MtcSlowRedis, eval_time: 15m }
      - alertname: MtcSlowRedis
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: j }
            exp_annotations: { summary: "One round trip to Redis in a hundred takes over 100 ms." }
  - interval: 1m
    input_series:
      - { series: 'mtc_unstorable_values_total{job="j",region="user"}', values: 0x5 2x5 }
      - { series: 'mtc_unstorable_keys_total{job="j",region="user"}', values: 0x11 }
    alert_rule_test:
      - { alertname: MtcValuesNotCached, eval_time: 5m }
      - alertname: MtcValuesNotCached
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, region: user }
            exp_annotations: { summary: "Keys or values of user cannot be stored. The log has the cause." }
  - interval: 1m
    input_series:
      - { series: 'mtc_l2_read_failures_total{instance="a",region="user"}', values: 0+9x20 }
      - { series: 'mtc_l2_down{instance="a"}', values: 1x10 0x10 }
    alert_rule_test:
      - { alertname: MtcRedisRefusing, eval_time: 10m }
      - alertname: MtcRedisRefusing
        eval_time: 19m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Redis is up but fails lookups of a, as it does when it is full." }
  - interval: 1m
    input_series:
      - { series: 'mtc_l2_queue_depth{instance="a"}', values: 0 900 0 0 900x6 }
    alert_rule_test:
      - { alertname: MtcRedisBusy, eval_time: 3m }
      - alertname: MtcRedisBusy
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Calls on a queue for a Redis that answers, but cannot keep up." }
  - interval: 1m
    input_series:
      - { series: 'mtc_feed_behind{instance="a"}', values: 0 1 0 0 1x5 }
    alert_rule_test:
      - { alertname: MtcFeedBehind, eval_time: 3m }
      - alertname: MtcFeedBehind
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The database's changes do not reach a in time, so followed entries are loaded again." }
