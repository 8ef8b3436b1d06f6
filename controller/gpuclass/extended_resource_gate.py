"""Finds out whether the API server has the feature gate DRAExtendedResource on."""

from gpuyard.api.names import DOMAIN
from gpuyard.controller.framework.apply import managed_objects
from gpuyard.controller.framework.context import Context
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import DEVICE_CLASS

_FIELD = "extendedResourceName"


class ExtendedResourceGate:
    """With the gate off, the server silently drops a DeviceClass's `extendedResourceName`."""

    def __init__(self, context: Context) -> None:
        self._client = context.client
        self._cache = context.cache
        self._is_on = False
        self._probed_at_sync: int | None = None

    async def is_on(self) -> bool:
        if not self._cache.serves(DEVICE_CLASS):
            return False
        if any(_FIELD in item["spec"] for item in managed_objects(self._cache, DEVICE_CLASS)):
            return True
        # The gate changes only with a restart of the API server, after which the classes are listed again.
        sync_count = self._cache.objects(DEVICE_CLASS).sync_count
        if self._probed_at_sync != sync_count:
            self._is_on = await self._probe()
            self._probed_at_sync = sync_count
        return self._is_on

    async def _probe(self) -> bool:
        probe = DEVICE_CLASS.manifest(f"probe.{DOMAIN}", None, {_FIELD: f"{DOMAIN}/probe"})
        try:
            stored = await self._client.create(DEVICE_CLASS.path(), probe, dry_run=True)
        except ApiError as error:
            if error.retryable:
                raise
            return True  # An admission policy has rejected the probe. The real classes will show the answer.
        return _FIELD in stored["spec"]
