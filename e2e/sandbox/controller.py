"""Runs a `gpuyard controller` process, on a cluster whose chart has no replica."""

from collections.abc import Sequence
from pathlib import Path

from e2e.sandbox.chart import NAMESPACE
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.daemon import GPUYARD, Daemon

ACCOUNT = "gpuyard-controller"


class Controller(Daemon):
    def __init__(
        self,
        cluster: Cluster,
        *flags: str,
        kubeconfig: Path | None = None,
        command: Sequence[str | Path] = (GPUYARD,),
    ) -> None:
        """Without `kubeconfig`, the controller uses the chart's service account for it."""
        kubeconfig = kubeconfig or cluster.write_kubeconfig(ACCOUNT, cluster.token(ACCOUNT))
        super().__init__(
            "controller",
            cluster.space,
            "127.0.0.1",
            *(*command, "controller", f"--namespace={NAMESPACE}", "--history-port=0", *flags),
            env={"KUBECONFIG": str(kubeconfig), "TMPDIR": str(cluster.folder)},
        )
