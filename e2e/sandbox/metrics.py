"""Reads the Prometheus text that a daemon serves."""

import re

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def parse_samples(text: str, name: str, **labels: str) -> list[Sample]:
    """Return the samples of the metric `name` that have all of `labels`."""
    # The parser would add `_total` to the names of DCGM's counters, so it is not shown the TYPE lines.
    families = text_string_to_metric_families(re.sub("(?m)^#.*", "", text))
    return [
        sample
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
