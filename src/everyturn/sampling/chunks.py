"""A rollout as episode objects."""

from collections import defaultdict
from typing import Any

from everyturn.episodes.logs import Episode, chains_in
from everyturn.episodes.multi import MultiAgentEpisode
from everyturn.episodes.single import SingleAgentEpisode
from everyturn.sampling.rollout import Rollout


def chunks_of(rollout: Rollout) -> list[Episode]:
    """One chunk for each episode that moved on, in the order of `rollout.batch()`."""
    found: dict[tuple[int, str], list[tuple[int, Any, SingleAgentEpisode]]] = defaultdict(list)
    for actor, log, _ in rollout._parts:
        spaces: dict[str, Any] = {
            "observation_space": log.obs_layout.space,
            "action_space": log.action_layout.space,
        }
        for row, chain in chains_in(log):
            eps_id, agent = log.eps_id(row), log.agent_id(row)
            if rollout._single_agent:
                member = SingleAgentEpisode(eps_id, **spaces)
            else:
                member = SingleAgentEpisode(
                    f"{eps_id}-{log.rows['rank'][row]}",
                    agent_id=agent,
                    module_id=actor,
                    multi_agent_episode_id=eps_id,
                    **spaces,
                )
            member._chain = chain
            found[log.rows["order"][row], eps_id].append((log.rows["rank"][row], agent, member))
    if rollout._single_agent:
        return [member for key in sorted(found) if len(member := found[key][0][2])]

    results, strays = {each.eps_id: each for each in rollout._results}, defaultdict(list)
    for eps_id, agent, tick, reward in rollout._uncredited:
        strays[eps_id].append((max(tick, 1), agent, reward))
    chunks: list[Episode] = []
    for (_, eps_id), members in sorted(found.items(), key=lambda item: item[0]):
        chunk = MultiAgentEpisode(eps_id, env_t_started=rollout._clocks_before.get(eps_id, 0))
        for _, agent, member in sorted(members, key=lambda each: each[0]):
            chunk._adopt(agent, member)
            chain = member._chain
            if chain.steps and chain.born[-1] <= chunk.env_t_started:  # held for late rewards
                chain.born[-1] = chain.ended = chunk.env_t_started + 1
        chunk.is_reset, chunk._strays = True, strays[eps_id]
        if result := results.get(eps_id):
            chunk.is_terminated, chunk.is_truncated = result.terminated, not result.terminated
        latest = max(member._chain.tick[-1] for *_, member in members)  # if an error cut it short
        chunk.env_t = (
            result.ticks if result else rollout._clocks_after.get(eps_id, max(latest, chunk.env_t))
        )
        if len(chunk) or result or chunk._strays:
            chunks.append(chunk)
    return chunks
