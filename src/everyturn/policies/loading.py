"""A trained policy on its own, with no environment."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.connectors.pointers import TooManyItemsError
from everyturn.envs.tick import Agent, checked_observations, checked_reward
from everyturn.errors import EnvError, UsageError
from everyturn.experience import rules
from everyturn.experience.columns import SINGLE_AGENT
from everyturn.experience.ids import Ids
from everyturn.policies.policy_set import PolicySet, load_policy_set
from everyturn.policies.spec import TrainedPolicy
from everyturn.sampling.actors import PolicyMapping
from everyturn.sampling.writer import LogWriter
from everyturn.search.gumbel import SearchResult
from everyturn.search.making import positions_of
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array, BadValueError, Tree, snapshot
from everyturn.spaces.masks import MASK
from everyturn.storage.files import FilePath
from everyturn.storage.ownership import exporting


def load_policy(
    folder: FilePath,
    name: str | None = None,
    *,
    model: Any = None,
    env_to_module: Any = None,
    module_to_env: Any = None,
    algorithm: Any = None,
    seed: int | None = None,
) -> "SavedPolicy":
    """The policy of a saved run; `name` picks one of several. `seed` is for exploring.

    Pass the model, connectors and algorithm again where they were your own code. The class of an
    algorithm is enough, and gets its stored settings.
    """
    code = {"env_to_module": env_to_module, "module_to_env": module_to_env}
    policies = load_policy_set(folder, name, model=model, algorithm=algorithm, **code).policies
    if len(policies) != 1:
        raise UsageError(
            f"{folder} has the policies {list(policies)}. Pick one with name= (or --name)."
        )
    (policy,) = policies.values()
    return SavedPolicy(policy, seed, Path(folder).expanduser().absolute())


class SavedPolicy:
    """It keeps each agent's history in a log, as the runner does, so views and memory are equal."""

    def __init__(
        self, policy: TrainedPolicy, seed: int | None = None, folder: Path | None = None
    ) -> None:
        self._policy, self._folder = policy, folder
        self._policy_set = PolicySet({policy.name: policy}, {}, {}, policy.teams)
        self._actor = policy.variant(policy.name, explore=False)
        self._rng = np.random.default_rng(seed)
        self._copies: dict[str, TrainedPolicy] = {}
        self.observation_space = policy.spaces.obs.space
        self.action_space = policy.spaces.actions.space
        self.reset()

    def __repr__(self) -> str:
        return f"Policy {self._actor.name!r} for {self._actor.spaces}"

    def reset(self) -> None:
        """Forget the history of every agent. Call it at the start of each episode."""
        self._writer = LogWriter(self._actor, None, Ids())
        self._heads: dict[Agent, int] = {}
        self._now = 0

    def act(
        self,
        obs: Tree,
        agent_id: Agent = None,
        reward: float = 0.0,
        info: Mapping[str, Any] | None = None,
        explore: bool = False,
    ) -> Tree:
        """The best action, or with `explore` one drawn as in training.

        `reward` is all that the agent was paid since its last action; only views read it.
        `info` carries the `action_mask` where the observation does not.
        """
        self._follow_masks(obs, info)
        agent, writer = SINGLE_AGENT if agent_id is None else agent_id, self._writer
        rows = self._observe(writer, agent, self._heads.get(agent, 0), obs, reward, info)
        self._heads[agent], self._actor.explore = rows.item(), explore
        sent = self._with_room(writer, lambda _: writer.act(rows, self._rng))
        self._now += 1
        if not self._now % 1024:
            writer.log, heads = writer.log.cut(np.array([*self._heads.values()]), writer.history)
            self._heads = dict(zip(self._heads, heads.tolist(), strict=True))
        return self._actor.spaces.actions.unstack(sent, 1)[0]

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
            wider = self._policy.reaching(2 * actor.spaces.masks.entries.counts)
            actor = self._sized(AgentSpaces.shared(obs, wider), actor.explore)

    def _sized(self, spaces: AgentSpaces, explore: bool) -> Any:
        """An actor for other sizes of the pointers, with the policy's present weights."""
        if spaces.key not in self._copies:
            self._copies[spaces.key] = self._policy.resized(spaces)
        if (sized := self._copies[spaces.key]) is not self._policy:
            sized.set_state(self._policy.get_state())
        return sized.variant(sized.name, explore)

    def _follow_masks(self, obs: Tree, info: Any) -> None:
        """Give the pointers the sizes of their masks."""
        if not self._policy.pointing:
            return
        spaces = self._policy.spaces_for_masks(obs, info)
        changed = spaces.key != self._actor.spaces.key
        if changed and self._heads and self._writer.history:
            raise UsageError(
                "The action_mask has changed its size, but the policy has a history with the old "
                "one. Call reset() first."
            )
        self._writer.actor = self._actor = self._sized(spaces, False)
        if changed:
            self.reset()

    def probabilities(
        self,
        obs: Tree,
        agent_id: Agent = None,
        reward: float = 0.0,
        info: Mapping[str, Any] | None = None,
    ) -> Array:
        """[n]: the odds of each Discrete action. It adds nothing to the history."""
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(
                f"probabilities needs a Discrete action space, not {self.action_space}."
            )
        self._follow_masks(obs, info)
        agent, trial = SINGLE_AGENT if agent_id is None else agent_id, copy.copy(self._writer)
        trial.log, heads = trial.log.cut(np.array([self._heads.get(agent, 0)]), trial.history)
        rows = self._observe(trial, agent, heads.item(), obs, reward, info)
        odds: Array = self._with_room(trial, lambda actor: actor.probabilities(trial.log, rows))[0]
        if self._actor.pointing:
            size = self._actor.pointing.sizes(self._actor.see(trial.log, rows))[0].item()
            return odds[: max(size, self._actor.spaces.masks.options)]
        return odds

    def search(self, position: Any, simulations: int = 200) -> SearchResult:
        """Search one position, and give its `action`, `weights` [actions] and `values` [players].

        `position` is an `et.Game`, a state of OpenSpiel or pgx, or for everyturn:connect_four the
        list of the columns played. Values begin with the mover's, and go on in seat order.
        """
        return SearchResult(*(each[0] for each in self.search_batch([position], simulations)))

    def search_batch(self, positions: Sequence[Any], simulations: int = 200) -> SearchResult:
        """`search` of N positions at once, which is much faster. Each result has a first axis N."""
        actor = self._policy.variant(self._policy.name, explore=False)
        return actor.search(positions_of(positions), self._rng, simulations)

    def export(self, path: FilePath) -> list[tuple[str, str, str, str]]:
        """Write the greedy policy as an ONNX graph. Returns a row for each input and output."""
        from everyturn.models.export import export

        with exporting(self._folder, Path(path).expanduser()) as place:
            return export(self._policy, place)

    def _observe(
        self, writer: LogWriter, agent: Agent, head: int, obs: Tree, reward: float, info: Any
    ) -> Array:
        """Pay the agent's step at `head`, and close it. Returns the new row, as [1]."""
        obs = snapshot(obs) if self._actor.spaces.changing else obs
        infos = [{MASK: info[MASK]} if info and MASK in info else {}]
        try:
            seen = checked_observations(self._actor.spaces, np.zeros(1), [obs], infos, True, False)
            reward = checked_reward(reward)
        except BadValueError as error:
            raise UsageError(f"Policy {self._actor.name!r} cannot act: {error}.") from None
        if self._policy.masked and seen.masks is None:
            raise UsageError(
                f"Policy {self._actor.name!r} was trained with action masks, and could choose an "
                f"illegal action without one. Pass info={{{MASK!r}: ...}}."
            )
        log = writer.log
        log.reserve(1, 1)
        rows = log.append(1)
        rules.pay(log.rows, log.payments, head, reward, self._now)
        rules.observe(log.rows, head, rows.item(), self._now)
        log.rows["agent"][rows] = log.ids.code(agent)
        writer.store(rows, seen)
        return rows

    def _mapping(self, name: str, explore: bool) -> PolicyMapping:
        return self._policy_set._mapping(name, explore)
