# Prometheus alert rules for a service that uses mtc. docs/operations.md says what to do about each.
groups:
  - name: mtc
    rules:
      - alert: MtcWrongEntries
        expr: sum by (job, region) (increase(mtc_audits_mismatched_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: Audits found entries of {{ $labels.region }} that differed from the database.
      - alert: MtcRedisDown
        expr: mtc_l2_down > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis, so its reads go to the database."
      - alert: MtcRedisRefusing
        expr: sum by (job, instance) (rate(mtc_l2_read_failures_total[2m])) > 0 and on (job, instance) mtc_l2_down == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Redis is up but fails lookups of {{ $labels.instance }}, as it does when it is full.
      - alert: MtcWritesWaiting
        expr: mtc_outbox_depth > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Writes of {{ $labels.region }} on {{ $labels.instance }} have not reached Redis.
      - alert: MtcNotHearingWrites
        expr: mtc_l1_untrusted > 0 and mtc_l2_down == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} reaches Redis, but its heartbeats do not come back."
      - alert: MtcResyncingOften
        expr: increase(mtc_resyncs_total[15m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps emptying its L1."
      - alert: MtcServingStale
        expr: sum by (job, region) (rate(mtc_stale_answers_total[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Loads of {{ $labels.region }} fail or are late, and callers get expired values.
      - alert: MtcLoadsStuck
        expr: sum by (job, region) (increase(mtc_loads_over_limit_total[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: The loads of {{ $labels.region }} are at their limit and do not end.
      - alert: MtcSlowRedis
        expr: histogram_quantile(0.99, sum by (job, le) (rate(mtc_l2_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One round trip to Redis in a hundred takes over 100 ms.
      - alert: MtcRedisBusy
        expr: min_over_time(mtc_l2_queue_depth[2m]) > 100
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: Calls on {{ $labels.instance }} queue for a Redis that answers, but cannot keep up.
      - alert: MtcFeedBehind
        expr: mtc_feed_behind > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The database's changes do not reach {{ $labels.instance }} in time, so followed entries are loaded again.
      - alert: MtcValuesNotCached
        expr: sum by (job, region) (increase(mtc_unstorable_values_total[1h]) + increase(mtc_unstorable_keys_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: Keys or values of {{ $labels.region }} cannot be stored. The log has the cause.
