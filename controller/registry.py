"""The list of all reconcilers."""

from collections.abc import Callable, Sequence

from gpuyard.controller.clusterpolicy.exporter_restarts import ExporterRestarter
from gpuyard.controller.clusterpolicy.mps_allocator import MpsAllocator
from gpuyard.controller.clusterpolicy.reconciler import ClusterPolicyReconciler
from gpuyard.controller.disruption.reconciler import EvictionReconciler
from gpuyard.controller.export.reconciler import ExportReconciler
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.gpuclass.reconciler import GpuClassReconciler
from gpuyard.controller.gpucordon.reconciler import GpuCordonReconciler
from gpuyard.controller.gpudriver.reconciler import GpuDriverReconciler
from gpuyard.controller.gpufirmwareupdate.reconciler import GpuFirmwareUpdateReconciler
from gpuyard.controller.gpuhealthrecord.reconciler import GpuHealthRecordReconciler
from gpuyard.controller.gpupartitionlayout.reconciler import GpuPartitionLayoutReconciler
from gpuyard.controller.gpurecoveryplan.reconciler import GpuRecoveryPlanReconciler
from gpuyard.controller.gpuremediation.reconciler import GpuRemediationReconciler
from gpuyard.controller.history.backup.reconciler import HistoryBackupReconciler
from gpuyard.controller.history.reconciler import HistoryReconciler
from gpuyard.controller.maintenance.reconciler import MaintenanceReconciler
from gpuyard.controller.nodelabels.reconciler import NodeLabelReconciler
from gpuyard.controller.otherstacks.reconciler import ObservedNodeReconciler
from gpuyard.controller.physicalgpu.reconciler import PhysicalGpuReconciler
from gpuyard.controller.validation.reconciler import ValidationReconciler

RECONCILERS: Sequence[Callable[[Context], Reconciler]] = (
    ClusterPolicyReconciler,
    ExporterRestarter,
    MpsAllocator,
    GpuClassReconciler,
    GpuPartitionLayoutReconciler,
    PhysicalGpuReconciler,
    ObservedNodeReconciler,
    NodeLabelReconciler,
    HistoryReconciler,
    HistoryBackupReconciler,
    ExportReconciler,
    GpuCordonReconciler,
    GpuHealthRecordReconciler,
    EvictionReconciler,
    GpuDriverReconciler,
    GpuFirmwareUpdateReconciler,
    GpuRecoveryPlanReconciler,
    GpuRemediationReconciler,
    MaintenanceReconciler,
    ValidationReconciler,
)
"""Conditions are listed, teardown blockers are asked for and `tear_down` is called in this order."""
