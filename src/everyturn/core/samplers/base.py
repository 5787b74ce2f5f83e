"""The protocol of every sampler: take new steps, give batches, save and restore."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from everyturn.core.experience.batch import Arrays
from everyturn.core.experience.log import Log
from everyturn.core.experience.ticks import SharedRows
from everyturn.core.experience.views import View
from everyturn.core.models.batches import Batch
from everyturn.core.samplers.batcher import Batcher
from everyturn.core.samplers.runs import Pass
from everyturn.core.settings import Count, OneOrMore, Stateful
from everyturn.errors import UsageError


class NewSteps:
    """The steps of one policy that closed since its last round of learning.

    `env_steps` is the run's count of environment steps, of which `new_env_steps` are new.
    `ReplayBuffer.add` takes this object as it takes a rollout.
    """

    def __init__(
        self,
        logs: Sequence[Log],
        batcher: Batcher,
        env_steps: int = 0,
        new_env_steps: int = 0,
        unfinished: int = 0,
    ) -> None:
        self.logs, self.env_steps, self.new_env_steps = logs, env_steps, new_env_steps
        self._batcher = batcher
        self._unfinished = unfinished  # steps that wait for their episode's end
        self._connected: list[Arrays | None] = []
        self._prepared: list[Batch | None] = []
        if batcher.policy.pipelines.has_statistics or batcher.fits_statistics:
            self._arrays()  # they take in the steps, whatever is sampled

    def _arrays(self) -> Arrays | None:
        """The steps after the connectors."""
        if not self._connected:
            self._connected.append(self._batcher.connect(self._batcher.read(self.logs), True))
        return self._connected[0]

    def batch(self) -> Batch | None:
        """Return the steps after the connectors and `prepare`, or None if there are none.

        Each agent's steps follow each other. The columns are those that a loss gets.
        """
        if (tensors := self._tensors()) is None:
            return None
        shared = (name for name, column in tensors.items() if isinstance(column, SharedRows))
        return tensors | {name: tensors[name].table[tensors[name].index] for name in shared}

    def _tensors(self) -> Batch | None:
        """The global state is still stored once for each tick."""
        if not self._prepared:
            self._prepared.append(self._batcher.prepared(self._arrays()))
        return self._prepared[0]


class Sampler(Stateful):
    """Turns new steps into the batches that an algorithm learns from. `data` returns one.

    Its fields are its settings. Each policy gets a copy, on which `start` is called, so create
    there whatever changes. That copy's `rng` is a NumPy generator that is saved with the run.
    """

    # Whether it keeps steps in a replay buffer, so that each update stands alone.
    _replays: ClassVar[bool] = False
    _offline: ClassVar[bool] = False  # whether its steps come from a dataset
    _needs_start: ClassVar[bool] = False  # whether a subclass must call its `start`

    columns: Annotated[tuple[str, ...], OneOrMore] = ()
    """Extra columns that the algorithm reads, besides those that every batch has."""
    views: dict[str, View] = {}  # noqa: RUF012
    """Columns that are read at each agent's earlier steps, for the loss alone."""
    num_envs: Count = 8
    """The default number of environments. The trainer's `num_envs` overrides it."""
    steps: Count = 128
    """The number of steps that each environment takes between two rounds of learning."""
    epochs: Count = 1
    """The number of passes over the batches that the default `learn` makes."""
    limits: dict[str, float] = {}  # noqa: RUF012
    """With `{"kl": 0.05}`, the default `learn` ends a round after the first batch whose loss metric
    `kl` is above 0.05.
    """
    prepare_each_epoch: bool = False
    """If true, the default `learn` calls `prepare_again` before each epoch but the first."""
    whole_episodes: bool = False
    """If true, steps are delayed until their episode ends, so `prepare` sees whole episodes."""
    joint: bool = False
    """If true, a row is a joint step of a team, and the loss gets all its members' networks."""
    search: bool = False
    """If true, the network gets `spec.game` and the actor gets `decision.games`, for tree search.

    An environment that cannot be searched raises an error.
    """
    overlap: bool = False
    """If true, the next rollout is collected during the update on the current one. It applies only
    if every algorithm of the run sets it. The trainer's `overlap` overrides it.
    """

    def with_columns(self, *names: str) -> Self:
        """Return a copy that also requests these columns."""
        return self.replace(columns=tuple(dict.fromkeys(self.columns + names)))

    @property
    def reads_env(self) -> bool:
        """Whether it asks a copy of the environment for something, wherever it learns."""
        return False

    @property
    def _keeps_no_log(self) -> bool:
        """Whether it is done with a round's logs when `add` returns."""
        return False

    def start(self) -> None:
        """Create the sampler's state."""

    def add(self, new: NewSteps) -> None:
        """Take in the steps of one round."""
        raise UsageError(f"The sampler {type(self).__name__} needs a method add(new).")

    def due(self) -> bool:
        """Return whether the algorithm's `learn` is to be called in this round."""
        return True

    def batches(self) -> Iterable[Batch]:
        """Yield the batches of one pass. Each loop over the `batches` of `learn` calls it."""
        raise UsageError(f"The sampler {type(self).__name__} needs a method batches().")

    def prepare_again(self) -> None:
        """Run the algorithm's `prepare` once more on this round's steps, for later passes."""
        raise UsageError(
            f"{type(self).__name__} cannot prepare its steps again. Rollouts and Offline can, "
            "with prepare_each_epoch=True and no joint steps."
        )

    def get_state(self) -> Any:
        """Return what a checkpoint must hold, as dicts, lists, numbers, arrays and tensors."""

    def set_state(self, state: Any) -> None:
        """Take on what `get_state` returned. It is called after `start`."""

    def minibatches(self, steps: Mapping[str, Any], size: int) -> Iterable[Batch]:
        """Return the rows of `steps` in batches of up to `size` with `weights`.

        Each loop over the result is one pass, in a new order.
        Several learners each get their share of a batch.
        """
        rows = np.arange(len(Batch(steps).row_weights()))
        if not len(rows):
            return ()
        return Pass(lambda: self._batcher.minibatches(dict(steps), rows[:, None], size).pieces())

    def for_loss(self, sample: Arrays) -> Batch:
        """Return a `ReplayBuffer`'s sample after the connectors, with the columns of a loss."""
        return self._batcher.replayed(self._batcher.connect(dict(sample)))

    def _started(self, batcher: Batcher) -> Self:
        """A copy that learns for the batcher's policy."""
        sampler = self._for_one_of(batcher.peers.size)
        sampler._start_with(batcher)
        return sampler

    def _start_with(self, batcher: Batcher) -> None:
        self._batcher, self.rng = batcher, batcher.rng
        self._require_saved_state()
        self.start()
        if self._needs_start and "_length" not in self.__dict__:
            raise UsageError(f"{type(self).__name__}.start must call super().start().")

    def _for_one_of(self, learners: int) -> Self:
        """A copy with the sizes that fall to one of several learners."""
        return self.replace()

    def _ticks(self, num_envs: int) -> int:
        """How many steps each environment takes in one round of sampling."""
        return self.steps

    def _held(self) -> Any:
        """What it keeps between rounds that no file stores, for learners that go back a round."""

    def _hold(self, held: Any) -> None:
        pass


class Batches:
    """What `learn` gets. Each loop over it is one pass over the batches of its `sampler`."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.sampler.batches())

    def _one_pass(self) -> Iterable[Batch]:
        """The sampler's own answer, which may have runs of batches."""
        return self.sampler.batches()
