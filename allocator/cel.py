"""Device selectors, evaluated by Google's CEL library with the types that Kubernetes adds."""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from gpuyard.allocator.device import Device, amount
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json

# With these, an expression may read an attribute that it does not name.
_INDIRECT = re.compile(r"\b(exists|exists_one|existsOne|all|map|filter|size|join|format|replace)\b|[+{\\]")
_VERSION = re.compile(r"([0-9]+)\.([0-9]+)\.([0-9]+)(?:-([^+]+))?(?:\+.+)?")


class CelError(GpuyardError):
    """The scheduler would stop at it too."""


class Unsupported(GpuyardError):
    """We cannot tell what the scheduler would do."""


class Selector:
    """A fleet has few kinds of device, so it is run once for each set of the values that it names."""

    def __init__(self, expression: str) -> None:
        self._expression = expression
        self._words = set(re.findall(r"\w+", expression))
        self._reads_all = bool(_INDIRECT.search(expression))
        self._domains = re.findall(r"""['"]([a-z0-9.-]+)['"]""", expression)
        self._relevant: dict[tuple[str, ...], list[str]] = {}
        self._results: dict[object, bool] = {}
        try:
            self._program = _environment().compile(expression)
        except RuntimeError as error:
            why = str(error).partition("\n")[0].rpartition(": ")[2]
            raise Unsupported(f"the selector {expression!r:.200} cannot be evaluated here: {why}") from None

    def __call__(self, device: Device) -> bool:
        attributes, capacity = (self._named(device.body.get(part, {})) for part in ("attributes", "capacity"))
        key = device.driver, device.is_shared, repr(attributes), repr(capacity)
        if key not in self._results:
            self._results[key] = self._evaluate(device, attributes, capacity)
        return self._results[key]

    def _named(self, listed: Json) -> Json:
        if (names := self._relevant.get(key := tuple(listed))) is None:
            names = self._relevant[key] = [
                n for n in key if self._reads_all or n.rpartition("/")[2] in self._words
            ]
        return {name: listed[name] for name in names}

    def _evaluate(self, device: Device, attributes: Json, capacity: Json) -> bool:
        def by_domain(listed: Json, value: Callable[[Json], object]) -> Json:
            found: Json = {
                domain: {} for domain in (device.driver, *self._domains)
            }  # An unknown one is empty.
            for name, own in listed.items():
                domain, _, id_ = name.rpartition("/")
                found.setdefault(domain or device.driver, {})[id_] = value(own)
            return found

        given = {
            "driver": device.driver,
            "allowMultipleAllocations": device.is_shared,
            "attributes": by_domain(attributes, _attribute),
            "capacity": by_domain(capacity, lambda own: _quantity(own["value"])),
        }
        result = self._program.eval(data={"device": given})
        if result.type() == cel.Type.BOOL:
            return bool(result.value())
        why = (
            str(result.value()).partition(": ")[2]
            if result.type() == cel.Type.ERROR
            else "it is not true or false"
        )
        why = re.sub("^Key not found in map : ", "the device has no ", why)
        raise CelError(
            f"the selector {self._expression!r:.200} fails on {device.node}/{device.body['name']}: {why}"
        )


selector = cache(Selector)


def _attribute(typed: Json) -> object:
    ((kind, value),) = typed.items()
    return _version(value) if kind == "version" else value


# The library cannot be given a type, so these are bytes: a letter, and the value's one spelling.


def _quantity(text: str | Decimal | int) -> bytes:
    return f"q{(amount(text) if isinstance(text, str) else Decimal(text)).normalize():f}".encode()


def _version(text: str) -> bytes:
    if not _VERSION.fullmatch(text):
        raise ValueError(f"{text!r} is not a semantic version")
    return f"v{text.partition('+')[0]}".encode()


def _value(encoded: bytes | bytearray) -> Any:
    kind, text = encoded[:1], encoded[1:].decode()
    if kind == b"q" or not (match := _VERSION.fullmatch(text)):
        return Decimal(text)
    early = [
        (0, int(part), "") if part.isdigit() else (1, 0, part) for part in (match[4] or "").split(".") if part
    ]
    return int(match[1]), int(match[2]), int(match[3]), not early, early


def _compare(one: bytes, other: bytes) -> int:
    if one[:1] != other[:1]:
        raise ValueError("a quantity cannot be compared with a version")
    return int(_value(one) > _value(other)) - int(_value(one) < _value(other))


@cache
def _environment() -> cel.Env:
    text, ours, whole, truth = cel.Type.STRING, cel.Type.BYTES, cel.Type.INT, cel.Type.BOOL
    functions: dict[str, tuple[cel.Type, list[cel.Type], Callable[..., object]]] = {
        "quantity": (ours, [text], _quantity),
        "semver": (ours, [text], _version),
        "compareTo": (whole, [ours, ours], _compare),
        "isGreaterThan": (truth, [ours, ours], lambda one, other: _compare(one, other) > 0),
        "isLessThan": (truth, [ours, ours], lambda one, other: _compare(one, other) < 0),
        "major": (whole, [ours], lambda own: _value(own)[0]),
        "minor": (whole, [ours], lambda own: _value(own)[1]),
        "patch": (whole, [ours], lambda own: _value(own)[2]),
        "asInteger": (whole, [ours], lambda own: int(_value(own))),
        "asApproximateFloat": (cel.Type.DOUBLE, [ours], lambda own: float(_value(own))),
    }
    declared = [
        cel.FunctionDecl(name, [cel.Overload(f"ours_{name}", result, takes, takes != [text], body)])
        for name, (result, takes, body) in functions.items()
    ]
    extensions = [
        ext_bindings.ExtBindings(),
        ext_lists.ExtLists(),
        ext_optional.ExtOptional(),
        ext_strings.ExtStrings(),
    ]
    return cel.NewEnv(
        variables={"device": cel.Type.Map(text, cel.Type.DYN)},
        extensions=[*extensions, cel.CelExtension("kubernetes", declared)],
    )
