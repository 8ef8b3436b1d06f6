"""Builds prometheus-client's metric families from samples whose label names differ.

The library's `add_metric` needs the same label names for every sample of a family. A GPU's series leave out
the labels that are unknown, such as the serial of a GPU that has none.
"""

from collections.abc import Iterable

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Sample

LabelledValue = tuple[dict[str, str], float]


def gauge(name: str, documentation: str, values: Iterable[LabelledValue]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, documentation)
    family.samples = [Sample(name, labels, value) for labels, value in values]
    return family


def counter(name: str, documentation: str, values: Iterable[LabelledValue]) -> CounterMetricFamily:
    """The samples have exactly this name, even if it does not end in `_total`."""
    family = CounterMetricFamily(name, documentation)
    family.samples = [Sample(name, labels, value) for labels, value in values]
    return family
