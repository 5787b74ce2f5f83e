"""A saved mixture on its own, with no environment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.models.policy import Policy
from everyturn.core.policies.players import TRAINED
from everyturn.core.spaces.layout import Tree, objects
from everyturn.core.storage.files import FilePath
from everyturn.errors import UsageError
from everyturn.parts.evaluation.entrants import entrant_of
from everyturn.parts.evaluation.mcts import Mcts
from everyturn.parts.evaluation.mixtures import Mixture, code_needed, members_of, read_mixture
from everyturn.parts.serving.histories import Histories
from everyturn.parts.serving.policy import ServedPolicy


class ServedMixture(Mixture):
    """A [mixture](populations.md#mixtures), as `load_policy` and `psro` return it. It can act."""

    def __init__(self, loaded: Mixture, seed: int | None = None) -> None:
        self.players, self.weights, self._run = loaded.players, loaded.weights, loaded._run
        self._entrant, self._rng = entrant_of(loaded), np.random.default_rng(seed)
        self._deal = self._entrant.dealer(TRAINED, self._entrant.teams)
        self._readers: dict[Policy, ServedPolicy] = {}
        self.reset()

    def reset(self) -> None:
        """Draw the players of a new episode, and forget all histories."""
        self._drawn = self._deal((int(self._rng.integers(2**63)),))
        self._histories: dict[Actor, Histories] = {}

    def act(
        self,
        obs: Tree,
        agent_id: Agent = None,
        reward: float = 0.0,
        info: Mapping[str, Any] | None = None,
    ) -> Tree:
        """Return the action of the player that was drawn. The arguments are those of a policy's."""
        agent = SINGLE_AGENT if agent_id is None else agent_id
        seen = self._reader(agent)._one(obs, reward, info)
        actor = self._drawn(agent, spaces := seen.obs.spaces)
        if actor not in self._histories:
            self._histories[actor] = Histories(actor)
        histories, told = self._histories[actor], replace(seen.obs, infos=objects([info]))
        rows = histories.observe([agent], told, seen.rewards)
        return spaces.actions.unstack(histories.writer.act(rows, self._rng), 1)[0]

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise UsageError(
            "A mixture draws its player anew for each episode, so it cannot be exported, recorded "
            "or frozen like one policy. Use its act and reset, et.evaluate, or a league's players."
        )

    export = _mapping = _refuse

    def _reader(self, agent: Agent) -> ServedPolicy:
        """A policy of this agent's, which knows its spaces and checks its observations."""
        for each in self._entrant.sets:
            policies = each.policies
            only = next(iter(policies.values())) if len(policies) == 1 else None
            if policy := policies.get(each.assigned(agent) or "") or only:
                if policy not in self._readers:
                    self._require_no_search()
                    self._readers[policy] = ServedPolicy(policy)
                return self._readers[policy]
        raise UsageError(
            f"No run of this mixture names a policy for agent {agent!r}, so its spaces are not "
            "known. Give act an agent_id of the game, or play the mixture with et.evaluate."
        )

    def _require_no_search(self) -> None:
        for each in members_of(self):
            if each.simulations or Mcts.is_named_by(each.player):
                raise UsageError(
                    f"{each.label} searches, and act has no position to search. Play this mixture "
                    "with et.evaluate or everyturn play."
                )


def load_mixture(folder: FilePath, seed: int | None, code: Mapping[str, Any]) -> ServedMixture:
    given = {key: each for key, each in code.items() if each is not None}
    for key in sorted(given.keys() - code_needed(folder) - {"rules"}):
        raise UsageError(f"{folder} is a mixture, for which {key}= has no effect. Leave it out.")
    return ServedMixture(read_mixture(folder, given), seed)
