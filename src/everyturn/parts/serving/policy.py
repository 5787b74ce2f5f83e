"""A trained policy on its own, with no environment."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from gymnasium import spaces

from everyturn.core import seams
from everyturn.core.collecting.actors import PolicyMapping
from everyturn.core.collecting.writer import LogWriter
from everyturn.core.envs.tick import Agent, Observations, checked_reward
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.models.policy import Policy
from everyturn.core.policies.players import HasPolicies, SetPlayer, Style
from everyturn.core.policies.policy_set import PolicySet, load_policy_set
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, BadValueError, Tree, snapshot
from everyturn.core.spaces.masks import MASK
from everyturn.core.storage.checkpoints import is_mixture
from everyturn.core.storage.files import FilePath
from everyturn.core.storage.ownership import exporting
from everyturn.errors import EnvError, UsageError
from everyturn.parts.datasets.codebook import Codebook
from everyturn.parts.search.gumbel import SearchResult
from everyturn.parts.search.making import positions_of
from everyturn.parts.serving.histories import Histories
from everyturn.parts.sets.pointers import TooManyItemsError
from everyturn.parts.sets.resizing import reaching, spaces_for_masks

Infos: TypeAlias = Sequence[Mapping[str, Any]] | Mapping[str, Any] | None
_Method = TypeVar("_Method", bound=Callable[..., Any])


class _Seen(NamedTuple):
    """N observations, and the rewards [N] that came with them."""

    obs: Observations
    rewards: Array


def _agents_of(agent_id: Agent) -> list[Agent]:
    return [SINGLE_AGENT if agent_id is None else agent_id]


def _info_for(masks: Array | None, given: Any) -> Any:
    """The masks of a table's rows are in their own columns."""
    return given if masks is None else {MASK: masks}


def _all_or_nothing(method: _Method) -> _Method:
    """A call that raises leaves the policy with the sizes and the histories that it had."""

    @functools.wraps(method)
    def guarded(self: "ServedPolicy", /, *arguments: Any, **keywords: Any) -> Any:
        before = self._actor, self._histories, self._scratch
        try:
            return method(self, *arguments, **keywords)
        except BaseException:
            self._actor, self._histories, self._scratch = before
            raise

    return cast(_Method, guarded)


def load_policy(
    folder: FilePath,
    name: str | None = None,
    *,
    model: Any = None,
    env_to_module: Any = None,
    module_to_env: Any = None,
    algorithm: Any = None,
    seed: int | None = None,
    stochastic: bool | None = None,
    snapshot: int | None = None,
    rules: Sequence[Callable[..., Any]] | None = None,
) -> "ServedPolicy":
    """Load the policy of a saved run, or [a saved mixture](populations.md#mixtures).

    `name` picks one of several policies, and `seed` seeds its draws. `stochastic` replaces the
    run's choice of [whether it samples](serving.md#greedy-or-stochastic). If the model, the
    connectors or the algorithm were your own code, pass them again. For an algorithm, its class is
    enough, and it gets the stored settings. `snapshot` is the step of one of a league's snapshots,
    and `rules` are the functions that a mixture holds.
    """
    code = {"env_to_module": env_to_module, "module_to_env": module_to_env}
    code |= {"model": model, "algorithm": algorithm}
    if is_mixture(folder):
        code |= {"name": name, "stochastic": stochastic, "snapshot": snapshot, "rules": rules}
        return cast(ServedPolicy, seams.load_mixture(folder, seed, code))  # with act and reset
    if rules is not None:
        raise UsageError(f"{folder} is no mixture, so rules= has no effect. Leave it out.")
    policies = load_policy_set(folder, name, snapshot, **code).policies
    if len(policies) != 1:
        raise UsageError(
            f"{folder} has the policies {list(policies)}. Pick one with name= (or --name)."
        )
    (policy,) = policies.values()
    if stochastic not in (None, True, False):
        raise UsageError(f"stochastic is True, False or None, not {stochastic!r:.60}.")
    policy.stochastic = policy.stochastic if stochastic is None else bool(stochastic)
    return ServedPolicy(policy, seed, Path(folder).expanduser().absolute())


@dataclass(frozen=True)
class Searching:
    """A player that searches before each move."""

    policy: "ServedPolicy"
    simulations: int


class ServedPolicy(HasPolicies):
    """A trained policy, as `load_policy` and `Trainer.policy` return it.

    It acts on the observations that you give it, and keeps each agent's history. Its spaces are
    `observation_space` and `action_space`.
    """

    def __init__(self, policy: Policy, seed: int | None = None, folder: Path | None = None) -> None:
        self._policy, self._folder = policy, folder
        self._actor = policy.variant(policy.name, explore=False)
        self._rng = np.random.default_rng(seed)
        self._copies: dict[str, Policy] = {}
        self.observation_space = policy.spaces.obs.space
        self.action_space = policy.spaces.actions.space
        self._book = Codebook.of(policy.spaces)
        self.reset()

    def __repr__(self) -> str:
        return f"Policy {self._actor.name!r} for {self._actor.spaces}"

    @property
    def stochastic(self) -> bool:
        """Whether the policy [samples its actions](serving.md#greedy-or-stochastic) by default."""
        return self._policy.stochastic

    def reset(self, agent_id: Agent = None) -> None:
        """Forget the history of one agent, or by default of all agents.

        Call it at the start of each episode.
        """
        if agent_id is None:
            self._histories = Histories(self._actor)
            self._scratch: dict[bool, Histories] = {}  # by whether the rows have masks
        else:
            self._histories.heads.pop(agent_id, None)

    @_all_or_nothing
    def act(
        self,
        obs: Tree,
        agent_id: Agent = None,
        reward: float = 0.0,
        info: Mapping[str, Any] | None = None,
        explore: bool | None = None,
    ) -> Tree:
        """Return an action: the greedy one, or a sampled one if the policy is `stochastic`.

        `explore=True` samples as in training, and `explore=False` is greedy, whatever the policy.
        `reward` is the sum of the agent's rewards since its last action, and only views read it. If
        the observation has no `action_mask`, pass the mask in `info`. A policy that learned from a
        table takes [a row of named values](logs.md#act-on-a-row), and answers in its labels.
        """
        agents, seen = _agents_of(agent_id), self._one(obs, reward, info)
        rows = self._histories.observe(agents, seen.obs, seen.rewards)
        sent = self._act(self._histories, rows, explore)
        if book := self._book_for(obs):
            return book.answers(sent, row=0)
        return self._actor.spaces.actions.unstack(sent, 1)[0]

    @_all_or_nothing
    def act_batch(
        self,
        obs: Tree,
        agent_ids: Sequence[Agent] | None = None,
        rewards: Any = None,
        infos: Infos = None,
        explore: bool | None = None,
    ) -> Tree:
        """Return the actions for [a batch](serving.md) of N observations, as `act` does for one.

        Each leaf of the observations and of the actions has a first axis of length N. A policy with
        views or memory keeps a history for each of `agent_ids`, which are 0 to N - 1 by default.
        `infos` is a list of N dicts, or one dict whose `action_mask` has the shape [N, n].
        """
        histories, rows = self._many(obs, agent_ids, rewards, infos, keep=True)
        actions = self._actor.spaces.actions
        sent = self._act(histories, rows, explore) if len(rows) else actions.zeros(0)
        book = self._book_for(obs)
        return book.answers(sent) if book else actions.join(sent)

    @_all_or_nothing
    def values(
        self,
        obs: Tree,
        agent_ids: Sequence[Agent] | None = None,
        rewards: Any = None,
        infos: Infos = None,
    ) -> Array:
        """Return the discounted return that the policy expects from each observation of a batch.

        The arguments are those of `act_batch`, and the result has the shape [N]. The call adds
        nothing to the histories.
        """
        histories, rows = self._many(obs, agent_ids, rewards, infos, keep=False)
        if not len(rows):
            return np.zeros(0, np.float32)
        writer = histories.writer
        found: Array = self._with_room(writer, lambda actor: actor.values(writer.log, rows))
        return found * self._policy.reward_scale()

    def _act(self, histories: Histories, rows: Array, explore: bool | None) -> Any:
        """Answer the `rows` that were just observed, or else take them back."""
        explore = self.stochastic if explore is None else explore
        self._actor.explore, writer = explore, histories.writer
        draws = explore and self._rng.bit_generator.state
        try:
            return self._with_room(writer, lambda _: writer.act(rows, self._rng))
        except BaseException:
            histories.undo()
            if draws:
                self._rng.bit_generator.state = draws
            raise

    def _with_room(self, writer: LogWriter, use: Callable[[Any], Any]) -> Any:
        """`use` its actor, or one whose pointers reach all items if it has no masks."""
        actor = self._actor
        while True:
            writer.actor = actor
            try:
                return use(actor)
            except EnvError as error:
                masked = actor.masked or MASK in writer.log.extras
                if masked or not isinstance(error.__cause__, TooManyItemsError):
                    raise
            finally:
                writer.actor = self._actor
            obs: Any = self.observation_space
            wider = reaching(self._policy, 2 * actor.spaces.masks.entries.counts)
            actor = self._sized(AgentSpaces.shared(obs, wider), actor.explore)

    def _sized(self, spaces: AgentSpaces, explore: bool) -> Any:
        """An actor for other sizes of the pointers, with the policy's present weights."""
        if spaces.key not in self._copies:
            self._copies[spaces.key] = self._policy.resized(spaces)
        if (sized := self._copies[spaces.key]) is not self._policy:
            sized.set_state(self._policy.get_state())
        return sized.variant(sized.name, explore)

    def _follow_masks(self, obs: Tree, info: Any, batched: bool) -> None:
        """Give the pointers the sizes of their masks."""
        if not self._policy.pointing:
            return
        spaces = spaces_for_masks(self._policy, obs, info, batched)
        changed = spaces.key != self._actor.spaces.key
        if changed and self._histories.heads and self._actor.history:
            raise UsageError(
                "The action_mask has changed its size, but the policy has a history with the old "
                "one. Call reset() first."
            )
        self._actor = self._sized(spaces, False)
        if changed:
            self.reset()

    @_all_or_nothing
    def probabilities(
        self,
        obs: Tree,
        agent_id: Agent = None,
        reward: Any = 0.0,
        info: Infos = None,
    ) -> Array:
        """Return the probability of each action of a `Discrete` space.

        They are those with which `explore=True` samples, except that DQN gives its greedy action
        the probability 1. The call adds nothing to the history. For [a batch](serving.md) of N
        observations, the other arguments are those of `act_batch`, and the result has N rows.
        """
        options = self._require_discrete()
        if batched := self._is_batch(obs):
            rewards = reward if np.ndim(reward) or reward else None
            histories, rows = self._many(obs, agent_id, rewards, info, keep=False)
            if not len(rows):
                return np.zeros((0, options))
        else:
            agents, seen = _agents_of(agent_id), self._one(obs, reward, info)
            histories = self._histories.trial(agents)
            rows = histories.observe(agents, seen.obs, seen.rewards)
        trial = histories.writer
        odds: Array = self._with_room(trial, lambda actor: actor.probabilities(trial.log, rows))
        if self._actor.pointing:
            size = self._actor.pointing.sizes(self._actor.see(trial.log, rows))[0].max().item()
            odds = odds[:, : max(size, self._actor.spaces.masks.options)]
        return odds if batched else odds[0]

    def _require_discrete(self) -> int:
        """Returns the number of actions."""
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(
                f"probabilities needs a Discrete action space, not {self.action_space}."
            )
        return int(self.action_space.n)

    def _is_batch(self, obs: Tree) -> bool:
        """Whether its first leaf of a fixed shape has one more axis. Bad input is refused later."""
        layout = self._actor.spaces.obs
        if book := self._book_for(obs):
            return np.ndim(obs.get(book.obs[0].column.name)) == 1
        with suppress(ValueError, TypeError):
            for leaf, part in zip(layout.leaves, layout.split(obs), strict=True):
                if leaf.numeric:
                    return np.ndim(part) == len(leaf.shape) + 1
        return False

    def search(self, position: Any, simulations: int = 200) -> SearchResult:
        """[Search](games.md#search-when-it-plays) one position with an AlphaZero policy.

        `position` is an `et.Game`, a state of OpenSpiel or pgx, or for `everyturn:connect_four` the
        list of the columns played. The result has the `action` to play, the search's `weights` for
        each action, and the `values` for each player. The values begin with the mover's, and
        continue in seat order.
        """
        return SearchResult(*(each[0] for each in self.search_batch([position], simulations)))

    def search_batch(self, positions: Sequence[Any], simulations: int = 200) -> SearchResult:
        """Search a list of N positions at once, which is much faster than N calls of `search`.

        Each part of the result has a first axis of length N.
        """
        actor = self._policy.variant(self._policy.name, self.stochastic)
        return actor.search(positions_of(positions), self._rng, simulations)

    def searching(self, simulations: int = 200) -> Searching:
        """Return an AlphaZero policy as a [player](judging.md#players) that searches each move."""
        return Searching(self, simulations)

    def export(
        self, path: FilePath, *, probabilities: bool = False
    ) -> list[tuple[str, str, str, str]]:
        """Write the policy to `path` as an [ONNX graph](export.md), which acts as `act` does.

        With `probabilities`, the graph has one more output, which is what the method of that name
        gives. The result lists the direction, name, dtype and shape of each input and output.
        """
        from everyturn.parts.export.graph import export

        if probabilities:
            self._require_discrete()
        with exporting(self._folder, Path(path).expanduser()) as place:
            return export(self._policy, place, probabilities)

    def _book_for(self, obs: Tree) -> Codebook | None:
        """The policy's codebook, if `obs` is a row of the table that it learned from."""
        return self._book if self._book and self._book.is_row(obs) else None

    def _one(self, obs: Tree, reward: Any, info: Any) -> _Seen:
        if book := self._book_for(obs):
            obs, masks = book.observed(obs, batched=False)
            return self._checked(obs, [reward], _info_for(masks, [info]), True)
        self._follow_masks(obs, info, False)
        return self._checked([obs], [reward], [info], False)

    def _many(
        self, obs: Tree, agent_ids: Any, rewards: Any, infos: Infos, keep: bool
    ) -> tuple[Histories, Array]:
        """Where a batch has been written, and its rows [N]."""
        if book := self._book_for(obs):
            obs, masks = book.observed(obs, batched=True)
            infos = _info_for(masks, infos)
        if isinstance(infos, Mapping | None) or self._actor.spaces.masks.in_obs:
            self._follow_masks(obs, infos, True)
        else:
            self._follow_masks(obs, next(iter(infos), None), False)
        seen, paid = self._checked(obs, rewards, infos, True)
        count, remembers = len(paid), self._actor.remembers
        if agent_ids is None and not remembers:
            masked = seen.masks is not None
            if masked not in self._scratch:
                self._scratch[masked] = Histories(self._actor)
            return self._scratch[masked], self._scratch[masked].only(SINGLE_AGENT, seen)
        agents = list(range(count) if agent_ids is None else agent_ids)
        if len(agents) != count or (remembers and len(set(agents)) < count):
            raise UsageError(
                f"There are {count:,} observations, so agent_ids needs as many "
                f"{'different ' * remembers}ids, not {agent_ids!r:.100}."
            )
        histories = self._histories if keep and remembers else self._histories.trial(agents)
        return histories, histories.observe(agents, seen, paid)

    def _checked(self, obs: Any, rewards: Any, infos: Any, batched: bool) -> _Seen:
        spaces = self._actor.spaces
        try:
            columns = spaces.stack(snapshot(obs) if spaces.changing else obs, batched)
            lengths = [*map(len, columns)]
            lengths += [len(x) for x in (rewards, infos) if not isinstance(x, Mapping | None)]
            if len(set(lengths)) != 1:
                raise UsageError(f"The parts of this batch have different lengths: {lengths}.")
            if isinstance(infos, Mapping):
                masks = spaces.masks.read_batch(columns, infos.get(MASK), lengths[0])
                if masks is not None:
                    spaces.masks.check(masks)
            else:
                masks = spaces.legal(columns, infos or ()) if lengths[0] else None
            paid = np.zeros(lengths[0])
            if rewards is not None:
                paid[:] = [checked_reward(each, i) for i, each in enumerate(rewards)]
        except (BadValueError, TypeError) as error:
            row = f" on row {error.index}" if batched and isinstance(error, BadValueError) else ""
            hint = " A batch has a first axis for its rows." * (batched and "NaN" not in str(error))
            if batched and isinstance(obs, list) and obs and isinstance(obs[0], Mapping):
                hint = " A batch is one dict of stacked arrays, not a list of dicts."
            raise UsageError(
                f"Policy {self._actor.name!r} cannot act{row}: {error}.{hint}"
            ) from None
        listed = () if spaces.masks.in_obs or isinstance(infos, Mapping | None) else infos
        lacking = masks is None or any((info or {}).get(MASK) is None for info in listed)
        if self._policy.masked and lacking and len(paid):
            raise UsageError(
                f"Policy {self._actor.name!r} was trained with action masks, and could choose an "
                f"illegal action without one. Pass info{'s' * batched}={{{MASK!r}: ...}}."
            )
        return _Seen(Observations(spaces, paid, columns, masks), paid)

    def _player(self, style: Style) -> SetPlayer:
        policy = self._policy
        return SetPlayer(PolicySet({policy.name: policy}, {}, {}, policy.teams), style)

    def _mapping(self, name: str, explore: bool | None) -> PolicyMapping:
        """What `Runner` and `record` ask for."""
        return self._player(Style(explore)).mapping(name)
