"""Reads the cluster's GPUHealthRecords."""

from collections.abc import Iterable

from pydantic import ValidationError

from gpuyard.api.gpuhealthrecord.status import HealthRecord
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.objects import GenericObject


def parse_records(session: Session, items: Iterable[GenericObject]) -> dict[str, HealthRecord]:
    """Return the records by name, and warn of each one that cannot be read."""
    records = {}
    for item in items:
        name = item["metadata"]["name"]
        try:
            records[name] = HealthRecord.model_validate(item.get("status"))
        except ValidationError:
            session.warn(
                f"the GPUHealthRecord {name} cannot be read; is this plugin older than the controller?"
            )
    return records
