"""What a pod asks for, in one form whether by a claim or as an extended resource."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from gpuyard.allocator import device_plugins
from gpuyard.allocator.cel import selector
from gpuyard.allocator.device import Device
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube.scheduling import runs_kubelet_1_34


class MissingClass(GpuyardError):
    pass


@dataclass(frozen=True, eq=False)
class DeviceRequest:
    claim: str
    name: str
    """The request's, or `request/subrequest`."""
    wanted: str
    """The class or the resource."""
    selects: Callable[[Device], bool]
    count: int | None = 1
    """None for all that a node has."""
    admin: bool = False
    tolerations: list[Json] = field(default_factory=list)
    capacity: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Constraint:
    claim: str
    requests: Sequence[str]
    attribute: str
    distinct: bool

    def binds(self, need: DeviceRequest) -> bool:
        named = (
            not self.requests or need.name in self.requests or need.name.partition("/")[0] in self.requests
        )
        return named and need.claim == self.claim

    def __str__(self) -> str:
        return f"{'distinctAttribute' if self.distinct else 'matchAttribute'} {self.attribute}"


@dataclass(frozen=True)
class PodRequests:
    requests: Sequence[Sequence[DeviceRequest]]
    """Of each, any one will do."""
    constraints: Sequence[Constraint] = ()


def of(stock: Snapshot, claims: Mapping[str, Json], resources: Mapping[str, int]) -> PodRequests:
    """`claims` has the specs of those that are not allocated yet."""
    requests, constraints = list[list[DeviceRequest]](), []
    for claim, spec in claims.items():
        for request in spec.get("devices", {}).get("requests", ()):
            forms = {f"{request['name']}/{own['name']}": own for own in request.get("firstAvailable", ())}
            forms = forms or {request["name"]: request["exactly"]}
            requests.append([_requested(stock, claim, name, form) for name, form in forms.items()])
        for own in spec.get("devices", {}).get("constraints", ()):
            attribute = own.get("matchAttribute") or own.get("distinctAttribute", "")
            constraints.append(
                Constraint(claim, own.get("requests", ()), attribute, "distinctAttribute" in own)
            )
    return PodRequests(requests + [[need] for need in _extended(stock, resources)], constraints)


def members(stock: Snapshot, name: str, more: Sequence[Json] = ()) -> Callable[[Device], bool]:
    """Whether a device is in that class, and passes the further selectors too."""
    if name not in stock.classes:
        raise MissingClass(f"there is no DeviceClass {name}{suggestion(name, [*stock.classes])}")
    listed = (*stock.classes[name].get("spec", {}).get("selectors", ()), *more)
    tests = [selector(own["cel"]["expression"]) for own in listed]
    return lambda device: "/" not in device.driver and all(test(device) for test in tests)


def suggestion(name: str, known: Sequence[str]) -> str:
    near = [own for own in known if own.startswith(f"{name}.")] or get_close_matches(name, known)
    return f"; did you mean {near[0]}?" if near else ""


def _requested(stock: Snapshot, claim: str, name: str, form: Json) -> DeviceRequest:
    selects = members(stock, form["deviceClassName"], form.get("selectors", ()))
    count = None if form.get("allocationMode") == "All" else form.get("count", 1)
    rest = (
        bool(form.get("adminAccess")),
        form.get("tolerations", []),
        form.get("capacity", {}).get("requests", {}),
    )
    return DeviceRequest(claim, name, form["deviceClassName"], selects, count, *rest)


def _extended(stock: Snapshot, resources: Mapping[str, int]) -> Iterator[DeviceRequest]:
    by_age = sorted(stock.classes.values(), key=lambda own: own["metadata"]["creationTimestamp"])
    classes = {own.get("spec", {}).get("extendedResourceName"): own["metadata"]["name"] for own in by_age}
    shown = {name for node in stock.nodes.values() for name in node.get("status", {}).get("capacity", ())}
    for resource, count in resources.items():
        if resource in classes or (resource in shown and device_plugins.vendor_of(resource)):
            yield DeviceRequest(
                "", resource, resource, _served(stock, resource, classes.get(resource)), count
            )
        elif resource not in shown:
            off = "; DRA serves such requests only with the feature gate DRAExtendedResource" * (
                not any(classes)
            )
            near = suggestion(resource, [name for name in (*classes, *shown) if name and "/" in name])
            raise MissingClass(f"no device plugin and no DeviceClass offers {resource}{off}{near}")


def _served(stock: Snapshot, resource: str, class_: str | None) -> Callable[[Device], bool]:
    in_class = members(stock, class_) if class_ else lambda _: False
    by_plugin = {name for name, node in stock.nodes.items() if left_to_plugin(node, resource)}
    return lambda device: device.driver == resource if device.node in by_plugin else in_class(device)


def left_to_plugin(node: Json, resource: str) -> bool:
    shown = node.get("status", {}).get("allocatable", {}).get(resource)
    return shown is not None and (shown != "0" or runs_kubelet_1_34(node))
