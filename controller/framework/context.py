"""What every reconciler is given."""

from collections.abc import Callable
from typing import Any, TypeVar

from gpuyard.controller.agent_client import AgentClients
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.config import Installation, Settings
from gpuyard.controller.consumers import ConsumerQuery
from gpuyard.controller.framework.reconciler_set import ReconcilerSet
from gpuyard.controller.framework.status import StatusWriter
from gpuyard.inventory.history.database import Database
from gpuyard.kube.client import Client
from gpuyard.runtime.events import EventRecorder

T = TypeVar("T")


class Context:
    def __init__(
        self,
        client: Client,
        events: EventRecorder,
        installation: Installation,
        settings: Settings,
        database: Database,
    ) -> None:
        self.client = client
        self.events = events
        self.installation = installation
        self.settings = settings
        self.database = database
        """The database of the history and of the exporters' outbox."""
        self.cache = ClusterCache(client, installation.namespace, settings.kubeconfig)
        self.status = StatusWriter(client, self.cache)
        self.agents = AgentClients(client, self.cache, installation.namespace)
        self.consumers = ConsumerQuery(client, self.cache, self.agents)
        self.reconcilers = ReconcilerSet()
        self._instances: dict[object, Any] = {}

    def get(self, factory: Callable[["Context"], T]) -> T:
        """Return the process's one instance of a reconciler or of a shared service, making it if need be.

        Call this from a constructor, since whatever is made may add a watch, and watches start only once.
        """
        if factory not in self._instances:
            self._instances[factory] = factory(self)
        instance: T = self._instances[factory]
        return instance
