"""Asks the agents what their GPUs are doing now."""

import asyncio
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.controller.agent_client import AgentClient

_AT_ONCE = 100
_SECONDS = 3

_Number = Annotated[float, Field(allow_inf_nan=False)]


class _Gpu(BaseModel):
    slot: str = Field(max_length=32)
    model: str | None = Field(None, max_length=512)
    pods: list[Annotated[str, Field(max_length=512)]] = Field(max_length=1024)
    busy: _Number | None = None
    memory_used: _Number | None = Field(None, alias="memoryUsedBytes")
    memory: _Number | None = Field(None, alias="memoryBytes")
    celsius: _Number | None = None
    watts: _Number | None = None


class _Answer(BaseModel):
    gpus: list[_Gpu] = Field(max_length=256)


async def gather(agents: Mapping[str, AgentClient]) -> Json:
    turns, gpus, silent = asyncio.Semaphore(_AT_ONCE), list[Json](), list[str]()

    async def ask(node: str, agent: AgentClient) -> None:
        try:
            async with turns, asyncio.timeout(_SECONDS):
                answer = _Answer.model_validate_json(await agent.readings())
            gpus.extend({"node": node, **gpu.model_dump(by_alias=True)} for gpu in answer.gpus)
        except (GpuyardError, TimeoutError, ValidationError):
            silent.append(node)

    await asyncio.gather(*(ask(*pair) for pair in agents.items()))
    return {"gpus": gpus, "silent": sorted(silent)}
