# Made by `make generate`; do not edit.
groups:
- name: gpuyard
  rules:
  - alert: GPUUnhealthy
    expr: max by (node, slot, serial, uuid) (gpuyard_gpu_healthy == 0 unless on (node, slot) gpuyard_gpu_cordoned
      == 1) unless on (node) (count by (node) (max by (node, slot, serial, uuid) (gpuyard_gpu_healthy == 0 unless
      on (node, slot) gpuyard_gpu_cordoned == 1)) > 1 unless on (node) (gpuyard_gpu_healthy == 1 unless on (node,
      slot) gpuyard_gpu_cordoned == 1))
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: GPU {{ $labels.slot }} of {{ $labels.node }} is out of service
      runbook_url: docs/runbook.md#gpuunhealthy
  - alert: GPUNodeUnhealthy
    expr: (count by (node) (max by (node, slot, serial, uuid) (gpuyard_gpu_healthy == 0 unless on (node, slot) gpuyard_gpu_cordoned
      == 1)) > 1 unless on (node) (gpuyard_gpu_healthy == 1 unless on (node, slot) gpuyard_gpu_cordoned == 1))
    for: 15m
    labels:
      severity: critical
    annotations:
      summary: No GPU of {{ $labels.node }} is healthy
      runbook_url: docs/runbook.md#gpunodeunhealthy
  - alert: GPUNeedsReset
    expr: max by (node, slot, serial, uuid) (gpuyard_gpu_row_remap_pending == 1 and on (node, slot) gpuyard_gpu_healthy
      == 1)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: GPU {{ $labels.slot }} of {{ $labels.node }} has a bad row of memory that only a reset replaces
      runbook_url: docs/runbook.md#gpuneedsreset
  - alert: GPUThrottledByHeat
    expr: max by (node, slot, serial, uuid) (gpuyard_gpu_throttled{reason="heat"} == 1)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: GPU {{ $labels.slot }} of {{ $labels.node }} is slowed down by heat
      runbook_url: docs/runbook.md#gputhrottledbyheat
  - alert: GPUUnwatched
    expr: count by (node) ((gpuyard_gpu_sample_age_seconds > 120 or gpuyard_gpu_xids_watched == 0) and on (node,
      slot) gpuyard_gpu_healthy == 1)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A fault on {{ $labels.node }} could go unseen
      runbook_url: docs/runbook.md#gpuunwatched
  - alert: GPUPrepareFailing
    expr: sum by (node, instance, driver, call) (increase(gpuyard_agent_call_errors_total[5m])) > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: The kubelet's {{ $labels.call }} calls fail on {{ or $labels.node $labels.instance }}
      runbook_url: docs/runbook.md#gpupreparefailing
  - alert: GPUAgentDown
    expr: max by (node, instance) (up{job="gpuyard-agent"}) == 0
    for: 10m
    labels:
      severity: critical
    annotations:
      summary: The agent on {{ or $labels.node $labels.instance }} does not answer
      runbook_url: docs/runbook.md#gpuagentdown
  - alert: GPUControllerDown
    expr: absent(gpuyard_controller_leading == 1)
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: No controller is leading
      runbook_url: docs/runbook.md#gpucontrollerdown
  - alert: GPUTaskFailing
    expr: count by (task) (gpuyard_agent_task_failing == 1 or gpuyard_controller_task_failing == 1)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The task {{ $labels.task }} keeps failing, in {{ $value }} of the processes
      runbook_url: docs/runbook.md#gputaskfailing
  - alert: GPUEvictionsHeldBack
    expr: max(gpuyard_controller_disruption_waiting_nodes) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Pods are left on unhealthy GPUs, as the disruption budget is used up
      runbook_url: docs/runbook.md#gpuevictionsheldback
  - alert: GPURemediationHalted
    expr: max(gpuyard_controller_remediation_circuit_breaker_open) == 1
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: Remediation has stopped, as too many nodes failed at once
      runbook_url: docs/runbook.md#gpuremediationhalted
  - alert: GPURemediationNeedsPerson
    expr: max by (node, slot, state) (gpuyard_controller_remediations{state=~"WaitingForApproval|NeedsAttention|MarkedForReplacement",reason!="Removed"})
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: 'GPU {{ $labels.slot }} of {{ $labels.node }} needs a person: {{ $labels.state }}'
      runbook_url: docs/runbook.md#gpuremediationneedsperson
  - alert: GPURemediationSlow
    expr: max by (node, slot) (gpuyard_controller_remediations{state=~"Waiting|InProgress"})
    for: 2h
    labels:
      severity: warning
    annotations:
      summary: GPU {{ $labels.slot }} of {{ $labels.node }} has not been repaired yet
      runbook_url: docs/runbook.md#gpuremediationslow
  - alert: GPUExportBacklog
    expr: max by (exporter) (gpuyard_export_backlog_age_seconds) > 900
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The exporter {{ $labels.exporter }} is not delivering
      runbook_url: docs/runbook.md#gpuexportbacklog
