# promtool test rules docker/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: each problem fires after a minute, and stops when it ends
    interval: 1m
    input_series:
      - {series: 'up{job="duckbrain-proxy"}', values: 1x10}
      - {series: duckbrain_proxy_paused, values: 0x10}
      - {series: 'duckbrain_proxy_warnings{code="writes_refused"}', values: 1x10}
      - {series: 'duckbrain_proxy_problems{code="upstream_down"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="entries_overdue"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="entries_parked"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="credential_refused"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="refused_in_a_row"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="narration_refused"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="records_lost"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="records_unclear"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="records_returned"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="uncopied_lost"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="records_stale"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="namespace_unreadable"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="copy_cut_short"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="gaps_overdue"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="watch_unsure"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="disk_full"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="outbox_unusable"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="diagnosis_failed"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="reload_refused"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="cannot_check"}', values: 0 1 1 1 0}
      - {series: 'duckbrain_proxy_problems{code="process_stopped"}', values: 0 1 1 1 0}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, code) (ALERTS{alertstate="firing"})', eval_time: 1m, exp_samples: []}
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="DuckBrainProxyUpstreamDown", code="upstream_down"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyEntryOverdue", code="entries_overdue"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyEntriesParked", code="entries_parked"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="credential_refused"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="refused_in_a_row"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="narration_refused"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="records_lost"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="records_unclear"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="records_returned"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="uncopied_lost"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="records_stale"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="namespace_unreadable"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="copy_cut_short"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="gaps_overdue"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="watch_unsure"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="disk_full"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="outbox_unusable"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="diagnosis_failed"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="reload_refused"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="cannot_check"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyProblem", code="process_stopped"}', value: 1}

  - name: the other rules fire, and a pause excuses open entries
    interval: 1m
    input_series:
      - {series: 'up{job="duckbrain-proxy"}', values: 0x61}
      - {series: duckbrain_proxy_paused, values: 1x61}
      - {series: 'duckbrain_proxy_problems{code="entries_overdue"}', values: 1x61}
      - {series: 'duckbrain_proxy_writes_total{outcome="unrecorded"}', values: 0+1x61}
      - {series: 'duckbrain_proxy_unprotected_writes_total{route="put"}', values: 0+1x61}
      - {series: duckbrain_proxy_outbox_unfinished_bytes, values: 81x61}
      - {series: duckbrain_proxy_outbox_max_bytes, values: 100x61}
    promql_expr_test:
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - {labels: '{alertname="DuckBrainProxyDown"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyWritesUnrecorded"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyOutboxNearlyFull"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyPausedTooLong"}', value: 1}
          - {labels: '{alertname="DuckBrainProxyWritesUnprotected"}', value: 1}
