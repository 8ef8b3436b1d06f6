"""The DRA v1 service of one driver name."""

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
    """Errors go back by claim: a gRPC error would void the whole batch."""

    def __init__(self, driver: str, preparer: ClaimPreparer, calls: CallMetrics) -> None:
        self._calls = calls
        self._driver = driver
        self._preparer = preparer

    async def NodePrepareResources(
        self, request: messages.NodePrepareResourcesRequest, context: object
    ) -> messages.NodePrepareResourcesResponse:
        began, outcomes = time.monotonic(), await self._preparer.prepare(self._driver, request.claims)
        self._count("prepare", began, sum(isinstance(outcome, str) for outcome in outcomes.values()))
        response = messages.NodePrepareResourcesResponse()
        for claim in request.claims:
            outcome, answer = outcomes[claim.uid], response.claims[claim.uid]
            if isinstance(outcome, str):
                answer.error = f"cannot prepare claim {claim.namespace}/{claim.name}: {outcome}"
            else:
                answer.devices.extend(outcome)
            self._log(claim, "prepared", answer.error, devices=[d.device_name for d in answer.devices])
        return response

    async def NodeUnprepareResources(
        self, request: messages.NodeUnprepareResourcesRequest, context: object
    ) -> messages.NodeUnprepareResourcesResponse:
        began, failure = time.monotonic(), ""
        try:
            await self._preparer.unprepare([(self._driver, claim.uid) for claim in request.claims])
        except GpuyardError as error:
            failure = f"cannot unprepare: {error}"
        self._count("unprepare", began, len(request.claims) if failure else 0)
        for claim in request.claims:
            self._log(claim, "unprepared", failure)
        answer = messages.NodeUnprepareResourceResponse(error=failure)
        return messages.NodeUnprepareResourcesResponse(claims={claim.uid: answer for claim in request.claims})

    def _count(self, call: str, began: float, errors: int) -> None:
        self._calls.observe(self._driver, call, seconds=time.monotonic() - began, errors=errors)

    def _log(self, claim: messages.Claim, done: str, failure: str, **more: object) -> None:
        """Once the answer is on its way: a pod is waiting for it."""
        about = {"driver": self._driver, "claim": f"{claim.namespace}/{claim.name}", "uid": claim.uid, **more}
        write = partial(log.warning if failure else log.info, "%s", failure or done, extra=about)
        asyncio.get_running_loop().call_soon(write)
