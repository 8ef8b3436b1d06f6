"""Evaluates CEL device selectors with Google's CEL library, plus the types that Kubernetes adds to it."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from gpuyard.allocator.device import Device, parse_amount
from gpuyard.allocator.errors import CelError, Unsupported
from gpuyard.api.json_types import Json

# With one of these, an expression may read an attribute whose name does not appear in it.
_INDIRECT_ACCESS = re.compile(
    r"\b(exists|exists_one|existsOne|all|map|filter|size|join|format|replace)\b|[+{\\]"
)
_SEMVER = re.compile(r"([0-9]+)\.([0-9]+)\.([0-9]+)(?:-([^+]+))?(?:\+.+)?")


class Selector:
    """A compiled selector.

    A fleet has few kinds of device, so the result is cached by the values that the expression can read.
    """

    def __init__(self, expression: str) -> None:
        self._expression = expression
        self._words = set(re.findall(r"\w+", expression))
        self._may_read_anything = bool(_INDIRECT_ACCESS.search(expression))
        self._quoted_domains = re.findall(r"""['"]([a-z0-9.-]+)['"]""", expression)
        self._readable_names: dict[tuple[str, ...], list[str]] = {}
        self._results: dict[object, bool] = {}
        try:
            self._program = _environment().compile(expression)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0].rpartition(": ")[2]
            raise Unsupported(f"the selector {expression!r:.200} cannot be evaluated here: {cause}") from None

    def __call__(self, device: Device) -> bool:
        attributes = self._readable(device.body.get("attributes", {}))
        capacity = self._readable(device.body.get("capacity", {}))
        key = (device.driver, device.is_shared, repr(attributes), repr(capacity))
        if key not in self._results:
            self._results[key] = self._evaluate(device, attributes, capacity)
        return self._results[key]

    def _readable(self, values: Mapping[str, Json]) -> Json:
        """Return those of a device's attributes or capacities that the expression can read."""
        all_names = tuple(values)
        names = self._readable_names.get(all_names)
        if names is None:
            names = [
                name
                for name in all_names
                if self._may_read_anything or name.rpartition("/")[2] in self._words
            ]
            self._readable_names[all_names] = names
        return {name: values[name] for name in names}

    def _evaluate(self, device: Device, attributes: Json, capacity: Json) -> bool:
        variable = {
            "driver": device.driver,
            "allowMultipleAllocations": device.is_shared,
            "attributes": self._by_domain(device.driver, attributes, _attribute_value),
            "capacity": self._by_domain(device.driver, capacity, lambda entry: _quantity(entry["value"])),
        }
        result = self._program.eval(data={"device": variable})
        if result.type() == cel.Type.BOOL:
            return bool(result.value())
        if result.type() == cel.Type.ERROR:
            cause = str(result.value()).partition(": ")[2]
            cause = re.sub("^Key not found in map : ", "the device has no ", cause)
        else:
            cause = "its result is neither true nor false"
        raise CelError(
            f"the selector {self._expression!r:.200} fails on {device.node}/{device.body['name']}: {cause}"
        )

    def _by_domain(self, driver: str, values: Json, convert: Callable[[Json], object]) -> Json:
        # In Kubernetes, a domain that the device lacks is an empty map and not an error.
        domains: Json = {domain: {} for domain in (driver, *self._quoted_domains)}
        for qualified_name, value in values.items():
            domain, _, name = qualified_name.rpartition("/")
            domains.setdefault(domain or driver, {})[name] = convert(value)
        return domains


compile_selector = cache(Selector)


def _attribute_value(attribute: Json) -> object:
    ((value_type, value),) = attribute.items()
    return _semver(value) if value_type == "version" else value


# The library accepts no custom types, so quantities and versions are passed as bytes: the letter q or v,
# then the value in canonical form, which makes == work.


def _quantity(value: str | Decimal | int) -> bytes:
    amount = parse_amount(value) if isinstance(value, str) else Decimal(value)
    return f"q{amount.normalize():f}".encode()


def _semver(text: str) -> bytes:
    if not _SEMVER.fullmatch(text):
        raise ValueError(f"{text!r} is not a semantic version")
    return f"v{text.partition('+')[0]}".encode()


def _decode(encoded: bytes | bytearray) -> Any:
    """Return a quantity as a Decimal, and a version as a tuple that sorts by semver's precedence."""
    text = encoded[1:].decode()
    version = _SEMVER.fullmatch(text)
    if encoded.startswith(b"q") or not version:
        return Decimal(text)
    identifiers = filter(None, (version[4] or "").split("."))
    prerelease = [(0, int(part), "") if part.isdigit() else (1, 0, part) for part in identifiers]
    return int(version[1]), int(version[2]), int(version[3]), not prerelease, prerelease


def _compare(left: bytes, right: bytes) -> int:
    if left[:1] != right[:1]:
        raise ValueError("a quantity cannot be compared with a version")
    if _decode(left) == _decode(right):
        return 0
    return 1 if _decode(left) > _decode(right) else -1


@cache
def _environment() -> cel.Env:
    string = cel.Type.STRING
    encoded = cel.Type.BYTES
    # Each entry has the result's type, the arguments' types and the implementation.
    functions: dict[str, tuple[cel.Type, list[cel.Type], Callable[..., object]]] = {
        "quantity": (encoded, [string], _quantity),
        "semver": (encoded, [string], _semver),
        "compareTo": (cel.Type.INT, [encoded, encoded], _compare),
        "isGreaterThan": (cel.Type.BOOL, [encoded, encoded], lambda left, right: _compare(left, right) > 0),
        "isLessThan": (cel.Type.BOOL, [encoded, encoded], lambda left, right: _compare(left, right) < 0),
        "major": (cel.Type.INT, [encoded], lambda version: _decode(version)[0]),
        "minor": (cel.Type.INT, [encoded], lambda version: _decode(version)[1]),
        "patch": (cel.Type.INT, [encoded], lambda version: _decode(version)[2]),
        "asInteger": (cel.Type.INT, [encoded], lambda quantity: int(_decode(quantity))),
        "asApproximateFloat": (cel.Type.DOUBLE, [encoded], lambda quantity: float(_decode(quantity))),
    }
    declarations = []
    for name, (result_type, argument_types, implementation) in functions.items():
        is_method = argument_types != [string]
        overload = cel.Overload(f"gpuyard_{name}", result_type, argument_types, is_method, implementation)
        declarations.append(cel.FunctionDecl(name, [overload]))
    return cel.NewEnv(
        variables={"device": cel.Type.Map(string, cel.Type.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
            cel.CelExtension("kubernetes", declarations),
        ],
    )
