"""Turns a pod's ResourceClaims and extended resources into one form of device request."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from gpuyard.allocator import device_plugins
from gpuyard.allocator.cel import compile_selector
from gpuyard.allocator.device import Device, is_extended_resource
from gpuyard.allocator.errors import MissingClass
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.json_types import Json
from gpuyard.kube.objects import ResourceClaimSpec, Toleration

DeviceFilter = Callable[[Device], bool]

NO_CLAIM = ""
"""The claim of a request for an extended resource."""


@dataclass(frozen=True, eq=False)
class DeviceRequest:
    claim: str
    name: str
    """The request's name, or `request/subrequest`."""
    class_name: str
    """The DeviceClass or the extended resource that is requested."""
    selects: DeviceFilter
    count: int | None = 1
    """None asks for all matching devices of a node."""
    admin_access: bool = False
    tolerations: Sequence[Toleration] = ()
    capacity: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Constraint:
    """A claim's `matchAttribute` or `distinctAttribute`."""

    claim: str
    request_names: Sequence[str]
    """If this is empty, the constraint applies to all of the claim's requests."""
    attribute: str
    distinct: bool

    def applies_to(self, request: DeviceRequest) -> bool:
        if request.claim != self.claim:
            return False
        names = self.request_names
        return not names or request.name in names or request.name.partition("/")[0] in names

    def __str__(self) -> str:
        return f"{'distinctAttribute' if self.distinct else 'matchAttribute'} {self.attribute}"


@dataclass(frozen=True)
class PodRequests:
    requests: Sequence[Sequence[DeviceRequest]]
    """Each request is a list of alternatives, as in `firstAvailable`. Any one of them satisfies it."""
    constraints: Sequence[Constraint] = ()


def pod_requests(
    snapshot: Snapshot, pending_claims: Mapping[str, ResourceClaimSpec], resources: Mapping[str, int]
) -> PodRequests:
    """Combine a pod's unallocated claims, given by name, with its extended resources."""
    requests = []
    constraints = []
    for claim, spec in pending_claims.items():
        for request in spec.get("devices", {}).get("requests", ()):
            requests.append(_alternatives(snapshot, claim, request))
        for constraint in spec.get("devices", {}).get("constraints", ()):
            attribute = constraint.get("matchAttribute") or constraint.get("distinctAttribute", "")
            distinct = "distinctAttribute" in constraint
            constraints.append(Constraint(claim, constraint.get("requests", ()), attribute, distinct))
    requests += [[request] for request in _extended_resource_requests(snapshot, resources)]
    return PodRequests(requests, constraints)


def class_filter(snapshot: Snapshot, name: str, extra_selectors: Sequence[Json] = ()) -> DeviceFilter:
    """Return a test of whether a device is in that DeviceClass and passes the extra selectors."""
    if name not in snapshot.classes:
        raise MissingClass(f"there is no DeviceClass {name}{did_you_mean(name, list(snapshot.classes))}")
    entries = (*snapshot.classes[name].get("spec", {}).get("selectors", ()), *extra_selectors)
    selectors = [compile_selector(entry["cel"]["expression"]) for entry in entries]
    return lambda device: not device.is_from_device_plugin and all(select(device) for select in selectors)


def classes_by_resource(snapshot: Snapshot) -> dict[str, str]:
    """Return the DeviceClass that serves each extended resource: the newest, and then the first by name."""
    by_name = [snapshot.classes[name] for name in sorted(snapshot.classes, reverse=True)]
    return {
        resource: item["metadata"]["name"]
        for item in sorted(by_name, key=lambda item: item["metadata"]["creationTimestamp"])
        if (resource := item.get("spec", {}).get("extendedResourceName"))
    }


def did_you_mean(name: str, known: Sequence[str]) -> str:
    """Return a clause that suggests the closest known name, or nothing if none is close."""
    close = [candidate for candidate in known if candidate.startswith(f"{name}.")]
    close = close or get_close_matches(name, known)
    return f"; did you mean {close[0]}?" if close else ""


def _alternatives(snapshot: Snapshot, claim: str, request: Json) -> list[DeviceRequest]:
    if not request.get("firstAvailable"):
        return [_parse_request(snapshot, claim, request["name"], request["exactly"])]
    return [
        _parse_request(snapshot, claim, f"{request['name']}/{subrequest['name']}", subrequest)
        for subrequest in request["firstAvailable"]
    ]


def _parse_request(snapshot: Snapshot, claim: str, name: str, body: Json) -> DeviceRequest:
    return DeviceRequest(
        claim=claim,
        name=name,
        class_name=body["deviceClassName"],
        selects=class_filter(snapshot, body["deviceClassName"], body.get("selectors", ())),
        count=None if body.get("allocationMode") == "All" else body.get("count", 1),
        admin_access=bool(body.get("adminAccess")),
        tolerations=body.get("tolerations", []),
        capacity=body.get("capacity", {}).get("requests", {}),
    )


def _extended_resource_requests(snapshot: Snapshot, resources: Mapping[str, int]) -> Iterator[DeviceRequest]:
    class_by_resource = classes_by_resource(snapshot)
    on_nodes: set[str] = set()
    for node in snapshot.nodes.values():
        on_nodes.update(node.get("status", {}).get("capacity", ()))

    for resource, count in resources.items():
        if resource in class_by_resource or (resource in on_nodes and device_plugins.vendor_of(resource)):
            selects = resource_filter(snapshot, resource, class_by_resource.get(resource))
            yield DeviceRequest(NO_CLAIM, resource, resource, selects, count)
        elif resource not in on_nodes:
            message = f"no device plugin and no DeviceClass provides {resource}"
            if not class_by_resource:
                message += "; DRA serves such requests only with the feature gate DRAExtendedResource"
            known = list(filter(is_extended_resource, (*class_by_resource, *on_nodes)))
            raise MissingClass(message + did_you_mean(resource, known))


def resource_filter(snapshot: Snapshot, resource: str, class_name: str | None) -> DeviceFilter:
    """Select the device plugin's devices on nodes that have one, and the class's devices elsewhere."""
    in_class = class_filter(snapshot, class_name) if class_name else lambda _: False
    plugin_nodes = {
        name
        for name, node in snapshot.nodes.items()
        if device_plugins.is_left_to_device_plugin(node, resource)
    }
    return lambda device: device.driver == resource if device.node in plugin_nodes else in_class(device)
