"""Reads DeviceTaintRules, which the scheduler obeys although no ResourceSlice shows their taints."""

from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import TAINT_RULE_VERSIONS, Kind
from gpuyard.kube.objects import GenericObject, Taint
from gpuyard.kube.scheduling import tolerates


@dataclass(frozen=True)
class TaintRule:
    name: str
    taint: Taint
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class: str | None = None
    """Only Kubernetes 1.34 has this field and the next."""
    expressions: Sequence[str] = ()
    """A device must pass all of these CEL selectors."""

    @classmethod
    def from_object(cls, body: GenericObject) -> "TaintRule":
        # The API's reference says that a rule without a selector matches nothing, but the scheduler
        # applies it to every device.
        selector = body["spec"].get("deviceSelector") or {}
        return cls(
            name=body["metadata"]["name"],
            taint=body["spec"]["taint"],
            driver=selector.get("driver"),
            pool=selector.get("pool"),
            device=selector.get("device"),
            device_class=selector.get("deviceClassName"),
            expressions=[
                entry["cel"]["expression"] for entry in selector.get("selectors", ()) if "cel" in entry
            ],
        )

    def covers_pool(self, driver: str, pool: str) -> bool:
        return self.driver in (None, driver) and self.pool in (None, pool)

    def covers_device(self, name: str) -> bool:
        """This tests only the name. The pool, the class and the expressions are the caller's to test."""
        return self.device in (None, name)


@dataclass(frozen=True)
class TaintRuleListing:
    kind: Kind[GenericObject] | None = None
    """The version of the kind that the cluster serves, if it serves any."""
    rules: Sequence[TaintRule] = ()
    """The rules whose taints keep pods off their devices."""
    forbidden: bool = False


async def list_taint_rules(client: Client) -> TaintRuleListing:
    for kind in TAINT_RULE_VERSIONS:
        try:
            items = await client.list_or_none(kind.path())
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            # The server checks the caller's rights before it looks whether it has the kind.
            if await client.serves(kind.api_version, kind.plural):
                return TaintRuleListing(kind, forbidden=True)
            continue
        if items is not None:
            return TaintRuleListing(
                kind, [rule for rule in map(TaintRule.from_object, items) if not tolerates((), rule.taint)]
            )
    return TaintRuleListing()
