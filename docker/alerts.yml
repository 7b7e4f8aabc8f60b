# Prometheus alert rules. The scrape job must be named duckbrain-proxy.
groups:
  - name: duckbrain-proxy
    rules:
      - alert: DuckBrainProxyDown
        expr: up{job="duckbrain-proxy"} == 0 or absent(up{job="duckbrain-proxy"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The proxy gives no metrics, so callers' writes may be reaching nothing.
          action: >-
            Start it, and read its log. If it runs, see the scrape's error: 403 means that the
            target's name needs --allowed-host, and 503 that the outbox cannot be read.

      - alert: DuckBrainProxyWritesUnrecorded
        expr: increase(duckbrain_proxy_writes_total{outcome="unrecorded"}[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: Writes were refused because the outbox could not record them.
          action: >-
            The log's write.unrecorded lines have the cause and the keys. Free disk space or raise
            --max-size, then have the callers write again, or run `duckbrain-proxy reconcile`.

      - alert: DuckBrainProxyOutboxNearlyFull
        expr: duckbrain_proxy_outbox_unfinished_bytes / duckbrain_proxy_outbox_max_bytes > 0.8
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Open and parked entries fill {{ $value | humanizePercentage }} of the outbox.
          action: Mend what `duckbrain-proxy status` names so that they drain, or restart with a higher --max-size.

      # The next three have rules of their own, which a route may name.
      - alert: DuckBrainProxyProblem
        expr: duckbrain_proxy_problems{code!~"entries_parked|entries_overdue|upstream_down"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The proxy has the problem {{ $labels.code }}.
          action: Run `duckbrain-proxy status`, which names the cause and the command. The runbook has each code.

      - alert: DuckBrainProxyEntriesParked
        expr: duckbrain_proxy_problems{code="entries_parked"} > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Entries are parked, and will not be delivered without an operator.
          action: Run `duckbrain-proxy status`, which names the cause and the command.

      - alert: DuckBrainProxyEntryOverdue
        expr: duckbrain_proxy_problems{code="entries_overdue"} > 0 unless ignoring(code) duckbrain_proxy_paused == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: An entry has been open for over a minute.
          action: Run `duckbrain-proxy status`, which names the cause and what to do.

      - alert: DuckBrainProxyUpstreamDown
        expr: duckbrain_proxy_problems{code="upstream_down"} > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: DuckBrain does not answer. Writes are recorded, and callers get 503.
          action: Start DuckBrain, or correct --upstream. The entries then go out by themselves.

      - alert: DuckBrainProxyPausedTooLong
        expr: duckbrain_proxy_paused == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Delivery has been paused for over an hour.
          action: Run `duckbrain-proxy outbox resume` once the work on DuckBrain is done.

      - alert: DuckBrainProxyWritesUnprotected
        expr: increase(duckbrain_proxy_unprotected_writes_total{route!="delete"}[1h]) > 0
        labels:
          severity: info
        annotations:
          summary: Writes by {{ $labels.route }} passed through without an entry, so their loss would go unnoticed.
          action: Have those callers use POST /api/memories, or drop this rule if that is accepted.
