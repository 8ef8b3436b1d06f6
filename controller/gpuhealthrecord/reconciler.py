"""Keeps the GPUHealthRecords in step with the faults that the agents report."""

from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler


class GpuHealthRecordReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "GPU health records")

    async def reconcile(self) -> None:
        """The rules follow in the next commit."""
