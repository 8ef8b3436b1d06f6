# For `promtool test rules`. Each case has series that must fire beside some that must not.
rule_files: [../../../deploy/prometheus/rules.yaml]
tests:
  - name: one alert for a GPU, one for a whole node, and none for what is cordoned or brief
    input_series:
      - {series: 'gpuyard_gpu_healthy{node="one",slot="a",serial="1"}', values: 0x30}
      - {series: 'gpuyard_gpu_healthy{node="one",slot="b",serial="2"}', values: 1 0 1x28}
      - {series: 'gpuyard_gpu_healthy{node="one",slot="c",serial="3"}', values: 0x30}
      - {series: 'gpuyard_gpu_cordoned{node="one",slot="c",serial="3"}', values: 1x30}
      - {series: 'gpuyard_gpu_healthy{node="all",slot="a"}', values: 0x30}
      - {series: 'gpuyard_gpu_healthy{node="all",slot="b"}', values: 0x30}
      - {series: 'gpuyard_gpu_healthy{node="lone",slot="a"}', values: 0x30}
    promql_expr_test:
      - eval_time: 20m
        expr: sum by (node, serial) (ALERTS{alertstate="firing",alertname="GPUUnhealthy"})
        exp_samples: [{labels: '{node="one",serial="1"}', value: 1}, {labels: '{node="lone"}', value: 1}]
      - eval_time: 20m
        expr: sum by (node) (ALERTS{alertstate="firing",alertname="GPUNodeUnhealthy"})
        exp_samples: [{labels: '{node="all"}', value: 1}]
  - name: warnings about GPUs that are in service
    input_series:
      - {series: 'gpuyard_gpu_healthy{node="a",slot="1"}', values: 1x30}
      - {series: 'gpuyard_gpu_healthy{node="b",slot="1"}', values: 0x30}
      - {series: 'gpuyard_gpu_healthy{node="c",slot="1"}', values: 1x30}
      - {series: 'gpuyard_gpu_row_remap_pending{node="a",slot="1"}', values: 1x30}
      - {series: 'gpuyard_gpu_row_remap_pending{node="b",slot="1"}', values: 1x30}
      - {series: 'gpuyard_gpu_throttled{node="a",slot="1",reason="heat"}', values: 1x30}
      - {series: 'gpuyard_gpu_throttled{node="c",slot="1",reason="power"}', values: 1x30}
      - {series: 'gpuyard_gpu_sample_age_seconds{node="a",slot="1"}', values: 0+60x30}
      - {series: 'gpuyard_gpu_sample_age_seconds{node="b",slot="1"}', values: 0+60x30}
      - {series: 'gpuyard_gpu_sample_age_seconds{node="c",slot="1"}', values: 3x30}
      - {series: 'gpuyard_gpu_xids_watched{node="c",slot="1"}', values: 0x30}
    promql_expr_test:
      - eval_time: 20m
        expr: sum by (node) (ALERTS{alertstate="firing",alertname="GPUNeedsReset"})
        exp_samples: [{labels: '{node="a"}', value: 1}]
      - eval_time: 20m
        expr: sum by (node) (ALERTS{alertstate="firing",alertname="GPUThrottledByHeat"})
        exp_samples: [{labels: '{node="a"}', value: 1}]
      - eval_time: 20m
        expr: sum by (node) (ALERTS{alertstate="firing",alertname="GPUUnwatched"})
        exp_samples: [{labels: '{node="a"}', value: 1}, {labels: '{node="c"}', value: 1}]
  - name: the daemons themselves
    input_series:
      - {series: 'up{job="gpuyard-agent",node="a"}', values: 0x30}
      - {series: 'up{job="gpuyard-agent",node="b"}', values: 1x30}
      - {series: 'gpuyard_agent_call_errors_total{node="a",call="prepare"}', values: 0+1x30}
      - {series: 'gpuyard_agent_call_errors_total{node="b",call="prepare"}', values: 0 1x29}
      - {series: 'gpuyard_agent_task_failing{node="a",task="OTLP"}', values: 1x30}
      - {series: 'gpuyard_agent_task_failing{node="b",task="OTLP"}', values: 1x30}
      - {series: 'gpuyard_agent_task_failing{node="b",task="slices"}', values: 0x30}
      - {series: gpuyard_controller_leading, values: 1x15 0x14}
      - {series: gpuyard_controller_disruption_waiting_nodes, values: 2x30}
      - {series: 'gpuyard_export_backlog_age_seconds{exporter="s3"}', values: 1000x30}
      - {series: 'gpuyard_export_backlog_age_seconds{exporter="log"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: GPUAgentDown
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations: {summary: The agent on a does not answer, runbook_url: "docs/runbook.md#gpuagentdown"}
    promql_expr_test:
      - eval_time: 20m
        expr: sum by (node) (ALERTS{alertstate="firing",alertname="GPUAgentDown"})
        exp_samples: [{labels: '{node="a"}', value: 1}]
      - eval_time: 20m
        expr: sum by (node) (ALERTS{alertstate="firing",alertname="GPUPrepareFailing"})
        exp_samples: [{labels: '{node="a"}', value: 1}]
      - eval_time: 20m
        expr: sum by (task) (ALERTS{alertstate="firing",alertname="GPUTaskFailing"})
        exp_samples: [{labels: '{task="OTLP"}', value: 1}]
      - eval_time: 15m
        expr: count(ALERTS{alertname="GPUControllerDown"})
        exp_samples: []
      - eval_time: 29m
        expr: count(ALERTS{alertstate="firing",alertname="GPUControllerDown"})
        exp_samples: [{labels: "{}", value: 1}]
      - eval_time: 20m
        expr: count(ALERTS{alertstate="firing",alertname="GPUEvictionsHeldBack"})
        exp_samples: [{labels: "{}", value: 1}]
      - eval_time: 20m
        expr: sum by (exporter) (ALERTS{alertstate="firing",alertname="GPUExportBacklog"})
        exp_samples: [{labels: '{exporter="s3"}', value: 1}]
  - name: remediation that has stopped, needs a person, or takes long
    input_series:
      - {series: gpuyard_controller_remediation_circuit_breaker_open, values: 0x10 1x130}
      - {series: 'gpuyard_controller_remediations{node="a",slot="1",state="NeedsAttention",reason="RebootRequired"}', values: 1x140}
      - {series: 'gpuyard_controller_remediations{node="b",slot="1",state="MarkedForReplacement",reason="Removed"}', values: 1x140}
      - {series: 'gpuyard_controller_remediations{node="c",slot="1",state="Waiting",reason="Queued"}', values: 1x140}
    promql_expr_test:
      - eval_time: 9m
        expr: sum by (alertname, node) (ALERTS{alertstate="firing",alertname=~"GPURemediation.*"})
        exp_samples: [{labels: '{alertname="GPURemediationNeedsPerson",node="a"}', value: 1}]
      - eval_time: 130m
        expr: sum by (alertname, node) (ALERTS{alertstate="firing",alertname=~"GPURemediation(Halted|Slow)"})
        exp_samples:
          - {labels: '{alertname="GPURemediationHalted"}', value: 1}
          - {labels: '{alertname="GPURemediationSlow",node="c"}', value: 1}
