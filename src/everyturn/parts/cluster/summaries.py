"""What the trainer gets in place of a rollout that goes from a worker to the learners."""

from typing import Any

from everyturn.core.collecting.rollout import Rollout


class RolloutSummary(Rollout):
    """A rollout without its logs. `reference` is that of the whole one, in Ray's store."""

    reference: Any

    def __init__(self, rollout: Rollout) -> None:
        vars(self).update(vars(rollout), _parts=[], _uncredited=[])
        self._counted = rollout._counts()

    def _counts(self) -> list[tuple[str, int]]:
        return self._counted
