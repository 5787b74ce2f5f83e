"""The trainer's settings for workers. Reading them needs no Ray."""

from typing import Annotated

from pydantic import Field, field_validator

from everyturn.learning.settings import Needs, Positive, Whole
from everyturn.policies.settings import PolicySettings

_WORKERS = Needs("workers")


class ClusterSettings(PolicySettings):
    workers: Annotated[Whole, Field(le=10_000)] = 0
    """The number of Ray actors that sample. With 0, the trainer samples by itself."""
    max_lag: Annotated[Whole, _WORKERS] = 0
    """The number of sampling rounds by which a slow worker may fall behind. With 0, each round
    waits for all workers.
    """
    worker_timeout: Annotated[Positive, _WORKERS] = 300.0
    """A worker is replaced if one rollout takes it longer than this many seconds."""
    worker_resources: Annotated[dict[str, Annotated[float, Field(ge=0)]], _WORKERS] = Field(
        default_factory=dict
    )
    """The Ray resources that each worker reserves, such as `{"GPU": 0.25}`. "CPU" is 1 unless you
    give it.
    """
    placement_timeout: Annotated[Positive, _WORKERS] = 30.0
    """The trainer waits this many seconds for the cluster to have room for the workers."""
    max_restarts: Annotated[Whole, _WORKERS] = 3
    """The run stops if one worker fails more than this many times in a row."""
    ray_address: Annotated[str | None, _WORKERS] = None
    """The address of the Ray cluster to join. By default the trainer uses the Ray that this process
    is connected to, or else `RAY_ADDRESS`, or else it starts a local Ray.
    """

    @field_validator("worker_resources")
    @classmethod
    def _whole_gpus(cls, resources: dict[str, float]) -> dict[str, float]:
        if (gpus := resources.get("GPU", 0.0)) > 1 and not gpus.is_integer():
            raise ValueError('above 1, "GPU" must be a whole number')
        return resources
