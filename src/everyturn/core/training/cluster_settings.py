"""The trainer's settings for workers and learners. Reading them needs no Ray."""

from typing import Annotated

from pydantic import Field, field_validator

from everyturn.core.policies.settings import PolicySettings
from everyturn.core.settings import Needs, Positive, Whole

START_SECONDS = 300  # that a new actor gets at least, to load torch and make its environments
PLACEMENT_SECONDS = 30.0
_WORKERS, _LEARNERS, _EITHER = Needs("workers"), Needs("learners"), Needs("workers or learners")
_Resources = dict[str, Annotated[float, Field(ge=0)]]


class ClusterSettings(PolicySettings):
    workers: Annotated[Whole, Field(le=10_000)] = 0
    """The number of Ray actors that sample. With 0, the trainer samples by itself."""
    overlap: bool | None = None
    """If true, the next rollout is [collected during the update](clusters.md#overlap). By default
    it is on if every algorithm of the run asks for it, as APPO does.
    """
    max_lag: Annotated[Whole, _WORKERS] = 0
    """The number of sampling rounds by which a slow worker may fall behind. With 0, each round
    waits for all workers.
    """
    worker_timeout: Annotated[Positive, _WORKERS] = 300.0
    """A worker is replaced if one rollout takes it longer than this many seconds."""
    worker_resources: Annotated[_Resources, _WORKERS] = Field(default_factory=dict)
    """The Ray resources that each worker reserves, such as `{"GPU": 0.25}`. "CPU" is 1 unless you
    give it.
    """
    learners: Annotated[Whole, Field(le=1024)] = 0
    """The number of Ray actors that [share each update](clusters.md#learners). With 0, the trainer
    learns by itself.
    """
    learner_timeout: Annotated[Positive, _LEARNERS] = 600.0
    """A learner is replaced if one round of learning takes it longer than this many seconds."""
    learner_resources: Annotated[_Resources, _LEARNERS] = Field(default_factory=dict)
    """The Ray resources that each learner reserves. "CPU" is 1 unless you give it, and so is "GPU"
    with `device="cuda"`.
    """
    placement_timeout: Annotated[Positive, _EITHER] = PLACEMENT_SECONDS
    """The trainer waits this many seconds for the cluster to have room for its actors. The time
    that they then take to start does not count.
    """
    max_restarts: Annotated[Whole, _EITHER] = 3
    """The run stops if one worker, or the group of learners, fails more than this many times in a
    row.
    """
    ray_address: Annotated[str | None, _EITHER] = None
    """The address of the Ray cluster to join. By default the trainer uses the Ray that this process
    is connected to, or else `RAY_ADDRESS`, or else it starts a local Ray.
    """

    @field_validator("worker_resources", "learner_resources")
    @classmethod
    def _whole_gpus(cls, resources: dict[str, float]) -> dict[str, float]:
        if (gpus := resources.get("GPU", 0.0)) > 1 and not gpus.is_integer():
            raise ValueError('above 1, "GPU" must be a whole number')
        return resources

    def _cpus(self) -> float:
        """That all actors reserve."""
        for_workers = self.workers * self.worker_resources.get("CPU", 1)
        return for_workers + self.learners * self.learner_resources.get("CPU", 1)

    def _worker_needs(self) -> dict[str, float]:
        """The resources of one worker."""
        return {"CPU": 1.0} | self.worker_resources
