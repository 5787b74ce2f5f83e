"""The trainer's settings for workers. Reading them needs no Ray."""

from typing import Annotated

from pydantic import Field, field_validator

from everyturn.learning.settings import Positive, Whole
from everyturn.policies.settings import PolicySettings


class ClusterSettings(PolicySettings):
    workers: Annotated[Whole, Field(le=10_000)] = 0
    """Ray actors that sample."""
    max_lag: Whole = 0
    """How many rounds a slow worker may fall behind. With 0, each round waits for all."""
    worker_timeout: Positive = 300.0
    """Seconds that a worker may take for one rollout before it is replaced."""
    worker_resources: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """What each worker reserves in Ray, such as `{"GPU": 0.25}`. "CPU" is 1 unless given."""
    placement_timeout: Positive = 30.0
    """Seconds to wait for the cluster to have room for the workers."""
    max_restarts: Whole = 3
    """Failures of one worker in a row that a run survives."""
    ray_address: str | None = None
    """The cluster to join. By default this process's Ray, `RAY_ADDRESS`, or a new local one."""

    @field_validator("worker_resources")
    @classmethod
    def _whole_gpus(cls, resources: dict[str, float]) -> dict[str, float]:
        if (gpus := resources.get("GPU", 0.0)) > 1 and not gpus.is_integer():
            raise ValueError('above 1, "GPU" must be a whole number')
        return resources
