"""Parses Kubernetes' quantities, such as `500m` and `16Gi`."""

from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity


def parse_amount(quantity: str) -> Decimal:
    return Decimal(parse_quantity(quantity))
