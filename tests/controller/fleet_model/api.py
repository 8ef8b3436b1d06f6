"""An in-memory API server with versions and watches, and a client that can die at any write."""

import json
from collections import defaultdict
from itertools import count

from gpuyard.kube.errors import ApiError
from tests.controller.maintenance.fake_cluster import merge_patch


class ControllerKilled(Exception):
    pass


class ApiServer:
    def __init__(self):
        self.objects = defaultdict(dict)
        """The objects by plural and name. A stored object is never changed in place."""
        self.watchers = defaultdict(list)
        """By plural, the functions that are given each object and whether it was deleted."""
        self._versions = count(1)

    def put(self, plural, body):
        name = body["metadata"]["name"]
        stored = self.objects[plural].get(name)
        if stored and body["metadata"].get("resourceVersion") not in (None, _version(stored)):
            raise ApiError(409, f"{plural}/{name} has changed")
        version = str(next(self._versions))
        defaults = {"uid": f"uid-{version}", "generation": 1, "creationTimestamp": "2026-01-01T00:00:00Z"}
        body = body | {"metadata": defaults | body["metadata"] | {"resourceVersion": version}}
        self.objects[plural][name] = body
        for watcher in self.watchers[plural]:
            watcher(body, False)
        return body

    def patch(self, plural, name, change):
        if name not in self.objects[plural]:
            raise ApiError(404, f"{plural}/{name} does not exist")
        return self.put(plural, merge_patch(self.objects[plural][name], change))

    def delete(self, plural, name):
        if body := self.objects[plural].pop(name, None):
            body = body | {"metadata": body["metadata"] | {"resourceVersion": str(next(self._versions))}}
            for watcher in self.watchers[plural]:
                watcher(body, True)


class Client:
    """One controller's connection. `dies` is asked before and after each write, and a death is final."""

    timeout = 1

    def __init__(self, server, fleet, dies):
        self._server = server
        self._fleet = fleet
        self._dies = dies
        self._is_dead = False

    async def get(self, path):
        if body := await self.get_or_none(path):
            return body
        raise ApiError(404, f"{path} does not exist")

    async def get_or_none(self, path):
        plural, name = self._target(path)
        return self._server.objects[plural].get(name)

    async def list_or_none(self, path, query):
        plural, _ = self._target(f"{path}/")
        if plural != "pods":
            return list(self._server.objects[plural].values())
        # The model has tenants' pods only, and those have no labels.
        if query.get("labelSelector"):
            return []
        node = query["fieldSelector"].removeprefix("spec.nodeName=").partition(",")[0]
        return [slot.pod for slot in self._fleet.nodes[node].slots if slot.pod]

    async def list_metadata(self, path, query):
        """Only the subject of an Event is looked up so, and the model drops Events."""
        return []

    async def create(self, path, body, *, dry_run=False):
        name = body["metadata"]["name"]
        if path.endswith("/eviction"):
            return self._write(self._fleet.evict, name)
        plural, _ = self._target(f"{path}/")
        if name in self._server.objects[plural]:
            raise ApiError(409, f"{plural}/{name} exists")
        return self._write(self._server.put, plural, _sent(body))

    async def replace(self, path, body):
        return self._write(self._server.put, self._target(path)[0], _sent(body))

    async def patch(self, path, change):
        return self._write(self._server.patch, *self._target(path), _sent(change))

    async def apply(self, path, body, manager):
        """Only a Node's conditions are applied, and all but Ready belong to the controller."""
        plural, name = self._target(path)
        ready = self._server.objects[plural][name]["status"]["conditions"][0]
        conditions = [ready, *_sent(body)["status"]["conditions"]]
        return self._write(self._server.patch, plural, name, {"status": {"conditions": conditions}})

    async def delete(self, path, preconditions):
        self._write(self._server.delete, *self._target(path))

    def _target(self, path):
        self._stop_if(False)
        return path.removesuffix("/status").split("/")[-2:]

    def _write(self, write, *arguments):
        self._stop_if(self._dies())
        written = write(*arguments)
        self._stop_if(self._dies())
        return written

    def _stop_if(self, dies):
        self._is_dead |= dies
        if self._is_dead:
            raise ControllerKilled


def _sent(body):
    return json.loads(json.dumps(body))


def _version(body):
    return body["metadata"]["resourceVersion"]
