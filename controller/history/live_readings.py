"""Asks the agents what their GPUs are doing at this moment, for `kubectl gpu top`."""

import asyncio
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.controller.agent_client import AgentClient

_MAX_CONCURRENT_AGENTS = 100
_TIMEOUT_SECONDS = 3

_Number = Annotated[float, Field(allow_inf_nan=False)]


class _GpuReading(BaseModel):
    slot: str = Field(max_length=32)
    model: str | None = Field(None, max_length=512)
    pods: list[Annotated[str, Field(max_length=512)]] = Field(max_length=1024)
    busy: _Number | None = None
    memory_used: _Number | None = Field(None, alias="memoryUsedBytes")
    memory: _Number | None = Field(None, alias="memoryBytes")
    celsius: _Number | None = None
    watts: _Number | None = None
    faults: list[Annotated[str, Field(max_length=64)]] = Field([], max_length=64)
    warnings: list[Annotated[str, Field(max_length=64)]] = Field([], max_length=64)
    affected_pods: list[Annotated[str, Field(max_length=512)]] = Field(
        [], max_length=1024, alias="affectedPods"
    )


class _AgentAnswer(BaseModel):
    gpus: list[_GpuReading] = Field(max_length=256)


async def gather(agents: Mapping[str, AgentClient]) -> Json:
    """Return every GPU's readings, and the nodes whose agents gave no usable answer in time."""
    turns = asyncio.Semaphore(_MAX_CONCURRENT_AGENTS)
    gpus: list[Json] = []
    silent_nodes: list[str] = []

    async def ask(node: str, agent: AgentClient) -> None:
        try:
            async with turns, asyncio.timeout(_TIMEOUT_SECONDS):
                answer = _AgentAnswer.model_validate_json(await agent.readings())
        except (GpuyardError, TimeoutError, ValidationError):
            silent_nodes.append(node)
        else:
            gpus.extend({"node": node, **gpu.model_dump(by_alias=True)} for gpu in answer.gpus)

    await asyncio.gather(*(ask(node, agent) for node, agent in agents.items()))
    return {"gpus": gpus, "silent": sorted(silent_nodes)}
