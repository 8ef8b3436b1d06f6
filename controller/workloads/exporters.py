"""The names and labels of the objects that run a vendor's metrics exporter."""

from gpuyard.vendors.exporter import VendorExporter


def exporter_name(exporter: VendorExporter) -> str:
    return f"gpuyard-{exporter.name}"


def exporter_labels(exporter: VendorExporter) -> dict[str, str]:
    return {"app.kubernetes.io/name": exporter_name(exporter)}
