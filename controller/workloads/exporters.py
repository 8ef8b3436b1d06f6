from gpuyard.vendors.exporter import VendorExporter


def exporter_name(daemon: VendorExporter) -> str:
    return f"gpuyard-{daemon.name}"


def exporter_labels(daemon: VendorExporter) -> dict[str, str]:
    return {"app.kubernetes.io/name": exporter_name(daemon)}
