"""The kubelet's DRA v1 gRPC service, for one driver name."""

import asyncio
import logging
import time
from functools import partial

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet import dra_pb2 as messages
from gpuyard.api.kubelet.dra_pb2_grpc import DRAPluginServicer
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.runtime.metrics import CallMetrics

log = logging.getLogger(__name__)


class DraService(DRAPluginServicer):
    """Each error is returned for its own claim, because a gRPC error would fail the whole batch."""

    def __init__(self, driver: str, preparer: ClaimPreparer, calls: CallMetrics) -> None:
        self._calls = calls
        self._driver = driver
        self._preparer = preparer

    async def NodePrepareResources(
        self, request: messages.NodePrepareResourcesRequest, context: object
    ) -> messages.NodePrepareResourcesResponse:
        started_at = time.monotonic()
        outcomes = await self._preparer.prepare(self._driver, request.claims)
        self._observe("prepare", started_at, sum(isinstance(outcome, str) for outcome in outcomes.values()))
        response = messages.NodePrepareResourcesResponse()
        for claim in request.claims:
            outcome = outcomes[claim.uid]
            answer = response.claims[claim.uid]
            if isinstance(outcome, str):
                answer.error = f"cannot prepare claim {claim.namespace}/{claim.name}: {outcome}"
            else:
                answer.devices.extend(outcome)
            devices = [device.device_name for device in answer.devices]
            self._log_later(claim, "prepared", answer.error, devices=devices)
        return response

    async def NodeUnprepareResources(
        self, request: messages.NodeUnprepareResourcesRequest, context: object
    ) -> messages.NodeUnprepareResourcesResponse:
        started_at = time.monotonic()
        failure = ""
        try:
            await self._preparer.unprepare([(self._driver, claim.uid) for claim in request.claims])
        except GpuyardError as error:
            failure = f"cannot unprepare: {error}"
        self._observe("unprepare", started_at, len(request.claims) if failure else 0)
        for claim in request.claims:
            self._log_later(claim, "unprepared", failure)
        answer = messages.NodeUnprepareResourceResponse(error=failure)
        return messages.NodeUnprepareResourcesResponse(claims={claim.uid: answer for claim in request.claims})

    def _observe(self, call: str, started_at: float, errors: int) -> None:
        self._calls.observe(self._driver, call, seconds=time.monotonic() - started_at, errors=errors)

    def _log_later(self, claim: messages.Claim, success: str, failure: str, **fields: object) -> None:
        """Log once the response has been sent, because a pod is waiting for it."""
        extra = {
            "driver": self._driver,
            "claim": f"{claim.namespace}/{claim.name}",
            "uid": claim.uid,
            **fields,
        }
        write = partial(log.warning if failure else log.info, "%s", failure or success, extra=extra)
        asyncio.get_running_loop().call_soon(write)
