"""Builds the alerts, as Prometheus rule groups. The runbook has a section for each, under its name."""

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json

_GPU_LABELS = "node, slot, serial, uuid"
_UNHEALTHY = (
    f"max by ({_GPU_LABELS}) (gpuyard_gpu_healthy == 0 unless on (node, slot) gpuyard_gpu_cordoned == 1)"
)
# A node whose driver has failed gets one alert, and not one for each of its GPUs.
_ALL_UNHEALTHY = (
    f"(count by (node) ({_UNHEALTHY}) > 1 unless on (node) "
    "(gpuyard_gpu_healthy == 1 unless on (node, slot) gpuyard_gpu_cordoned == 1))"
)
_HEALTHY = "on (node, slot) gpuyard_gpu_healthy == 1"
_THIS_GPU = "GPU {{ $labels.slot }} of {{ $labels.node }}"


def groups(spec: PolicySpec) -> list[Json]:
    stale_seconds = max(120, 3 * spec.health.check_interval_seconds)
    alerts = (
        (
            "GPUUnhealthy",
            "critical",
            "2m",
            f"{_UNHEALTHY} unless on (node) {_ALL_UNHEALTHY}",
            f"{_THIS_GPU} is out of service",
        ),
        ("GPUNodeUnhealthy", "critical", "15m", _ALL_UNHEALTHY, "No GPU of {{ $labels.node }} is healthy"),
        (
            "GPUNeedsReset",
            "warning",
            "15m",
            f"max by ({_GPU_LABELS}) (gpuyard_gpu_row_remap_pending == 1 and {_HEALTHY})",
            f"{_THIS_GPU} has a bad row of memory that only a reset replaces",
        ),
        (
            "GPUThrottledByHeat",
            "warning",
            "15m",
            f'max by ({_GPU_LABELS}) (gpuyard_gpu_throttled{{reason="heat"}} == 1)',
            f"{_THIS_GPU} is slowed down by heat",
        ),
        (
            "GPUUnwatched",
            "warning",
            "15m",
            f"count by (node) ((gpuyard_gpu_sample_age_seconds > {stale_seconds} "
            "or gpuyard_gpu_xids_watched == 0) "
            f"and {_HEALTHY})",
            "A fault on {{ $labels.node }} could go unseen",
        ),
        (
            "GPUPrepareFailing",
            "warning",
            "10m",
            "sum by (node, instance, driver, call) (increase(gpuyard_agent_call_errors_total[5m])) > 0",
            "The kubelet's {{ $labels.call }} calls fail on {{ or $labels.node $labels.instance }}",
        ),
        (
            "GPUAgentDown",
            "critical",
            "10m",
            'max by (node, instance) (up{job="gpuyard-agent"}) == 0',
            "The agent on {{ or $labels.node $labels.instance }} does not answer",
        ),
        (
            "GPUControllerDown",
            "warning",
            "10m",
            "absent(gpuyard_controller_leading == 1)",
            "No controller is leading",
        ),
        (
            "GPUTaskFailing",
            "warning",
            "15m",
            "count by (task) (gpuyard_agent_task_failing == 1 or gpuyard_controller_task_failing == 1)",
            "The task {{ $labels.task }} keeps failing, in {{ $value }} of the processes",
        ),
        (
            "GPUEvictionsHeldBack",
            "warning",
            "15m",
            "max(gpuyard_controller_disruption_waiting_nodes) > 0",
            "Pods are left on unhealthy GPUs, as the disruption budget is used up",
        ),
        (
            "GPURemediationHalted",
            "critical",
            "2m",
            "max(gpuyard_controller_remediation_circuit_breaker_open) == 1",
            "Remediation has stopped, as too many nodes failed at once",
        ),
        (
            "GPURemediationNeedsPerson",
            "warning",
            "5m",
            "max by (node, slot, state) (gpuyard_controller_remediations"
            '{state=~"WaitingForApproval|NeedsAttention|MarkedForReplacement",reason!="Removed"})',
            f"{_THIS_GPU} needs a person: {{{{ $labels.state }}}}",
        ),
        (
            "GPURemediationSlow",
            "warning",
            "2h",
            'max by (node, slot) (gpuyard_controller_remediations{state=~"Waiting|InProgress"})',
            f"{_THIS_GPU} has not been repaired yet",
        ),
        (
            "GPUExportBacklog",
            "warning",
            "15m",
            "max by (exporter) (gpuyard_export_backlog_age_seconds) > 900",
            "The exporter {{ $labels.exporter }} is not delivering",
        ),
    )
    rules = [
        {
            "alert": name,
            "expr": expression,
            "for": wait,
            "labels": {"severity": severity},
            "annotations": {
                "summary": summary,
                "runbook_url": f"{spec.prometheus.runbook_url}#{name.lower()}",
            },
        }
        for name, severity, wait, expression, summary in alerts
    ]
    return [{"name": "gpuyard", "rules": rules}]
