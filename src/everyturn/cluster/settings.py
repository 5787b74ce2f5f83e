"""The trainer's settings for workers. Reading them needs no Ray."""

from typing import Annotated

from pydantic import Field, field_validator

from everyturn.learning.settings import Needs, Positive, Whole
from everyturn.policies.settings import PolicySettings

_WORKERS = Needs("workers")


class ClusterSettings(PolicySettings):
    workers: Annotated[Whole, Field(le=10_000)] = 0
    """Ray actors that sample."""
    max_lag: Annotated[Whole, _WORKERS] = 0
    """How many rounds a slow worker may fall behind. With 0, each round waits for all."""
    worker_timeout: Annotated[Positive, _WORKERS] = 300.0
    """Seconds that a worker may take for one rollout before it is replaced."""
    worker_resources: Annotated[dict[str, Annotated[float, Field(ge=0)]], _WORKERS] = Field(
        default_factory=dict
    )
    """What each worker reserves in Ray, such as `{"GPU": 0.25}`. "CPU" is 1 unless given."""
    placement_timeout: Annotated[Positive, _WORKERS] = 30.0
    """Seconds to wait for the cluster to have room for the workers."""
    max_restarts: Annotated[Whole, _WORKERS] = 3
    """Failures of one worker in a row that a run survives."""
    ray_address: Annotated[str | None, _WORKERS] = None
    """The cluster to join. By default this process's Ray, `RAY_ADDRESS`, or a new local one."""

    @field_validator("worker_resources")
    @classmethod
    def _whole_gpus(cls, resources: dict[str, float]) -> dict[str, float]:
        if (gpus := resources.get("GPU", 0.0)) > 1 and not gpus.is_integer():
            raise ValueError('above 1, "GPU" must be a whole number')
        return resources
