"""A table's steps as the columns of a dataset's file. Arrow writes the JSON, a column at a time."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core.experience.columns import INFOS, LOGP, SINGLE_AGENT
from everyturn.core.experience.rules import TERMINATED, TRUNCATED
from everyturn.core.experience.views import box_of
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import encode_space
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.parts.datasets.columns import pa, to_arrow
from everyturn.parts.datasets.schema import TIMES
from everyturn.parts.tables.sources import pc
from everyturn.parts.tables.steps import Block, Steps


class FileMaker:
    """`episodes` and `agents` are the ids as Arrow text. A table of one agent has no `agents`."""

    def __init__(
        self, spaces: AgentSpaces, episodes: Any, agents: Any, timed: bool, first_episode: int
    ) -> None:
        self._spaces, self._timed, self.next_episode = spaces, timed, first_episode
        self._episodes, self._several = episodes, agents is not None
        self._agents = agents if self._several else pa.array([SINGLE_AGENT])

    def file(
        self, block: Block, steps: Steps, obs: list[Array], actions: list[Array], masks: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The table and its metadata. `obs` and `masks` have all N rows, and `actions` the S steps.

        `masks` are those for the infos, or None.
        """
        rows, spaces, count = steps.rows, self._spaces, len(steps.rows)
        new_episode = np.diff(block.episode[rows], prepend=-1) != 0
        episode, agent = new_episode.cumsum() - 1, steps.is_first.cumsum() - 1
        (reward,), status = block.values["reward"].values(), steps.status[rows] * steps.is_last
        columns = {
            "eps_id": self._episodes.take(block.episode[rows]),
            "agent_id": self._agents.take(block.agent[rows]),
            "obs": to_arrow(spaces.obs, [each[rows] for each in obs], count),
            "actions": to_arrow(spaces.actions, actions, count),
            "new_obs": to_arrow(spaces.obs, [each[steps.following] for each in obs], count),
            "episode": self.next_episode + episode,
            "agent": agent - agent[new_episode][episode],
            "t": np.arange(count) - np.flatnonzero(steps.is_first)[agent],
            "tick": steps.tick[rows],
            "durations": steps.new_tick - steps.tick[rows],
            "rewards": steps.collected(reward),
            "terminateds": status == TERMINATED,
            "truncateds": status == TRUNCATED,
        }
        pair = [encode_space(each.space) for each in (spaces.obs, spaces.actions)]
        metadata: dict[str, Any] = {"spaces": [pair], "outputs": {}, "stepless": []}
        if self._timed:
            columns |= zip(TIMES, (block.time[rows], steps.new_time), strict=True)
            metadata["clock"] = True
        for chances in block.values["probability"].values():
            columns[LOGP] = np.log(chances[rows]).astype(np.float32)
            metadata["outputs"][LOGP] = encode_space(box_of((), np.dtype(np.float32)))
            metadata["probabilities"] = True

        # The numbers of a step arrive with the observation after it, as from `env.step`.
        numbers = {name: steps.collected(x) for name, x in block.values["info"].items()}
        earlier = {name: np.roll(each, 1) for name, each in numbers.items()}
        latest = {name: each[steps.is_last] for name, each in numbers.items()}
        finals = steps.following[steps.is_last]
        columns[INFOS] = _infos(earlier, ~steps.is_first, masks, rows)
        final_infos = _infos(latest, np.ones(len(finals), bool), masks, finals).fill_null("{}")
        columns["step_notes"] = self._payments(block, steps, reward)
        notes = self._episode_notes(block, steps, columns, final_infos, episode)
        columns["episode_notes"] = notes.take(pa.array(episode, mask=~new_episode))
        for name in ("eps_id", "agent_id", INFOS, "step_notes", "episode_notes"):
            columns[name] = columns[name].cast(pa.large_string())
        self.next_episode += len(notes)
        return pa.table(columns), metadata

    def _payments(self, block: Block, steps: Steps, reward: Array) -> Any:
        """The rewards that a step gets from later rows, with the tick and the time of each."""
        paid = np.where(steps.credited, np.nan_to_num(reward), 0)
        delay, before = steps.tick - steps.tick[steps.latest] - 1, paid.cumsum() - paid
        late = np.flatnonzero((paid != 0) & ~steps.acts & ((delay > 0) | self._timed))
        parts = [delay[late], ",", paid[late], ",", (before - before[steps.latest])[late]]
        texts = _text("[", *parts, *[",", block.time[late]] * self._timed, "]")
        owners, lists = np.unique(steps.step[late], return_inverse=True)
        notes = _text('{"payments":', _lists(texts, lists, len(owners)), "}")
        return notes.take(pc.index_in(np.arange(len(steps.rows)), pa.array(owners)))

    def _episode_notes(
        self, block: Block, steps: Steps, columns: Mapping[str, Any], infos: Any, episode: Array
    ) -> Any:
        """One text for each episode, with the keys that `TableWriter` gives it."""
        lasts, firsts = np.flatnonzero(steps.is_last), np.unique(episode, return_index=True)[1]
        ids, rows = _quoted(columns["eps_id"].take(firsts)), steps.rows[firsts]
        own = ids.take(episode[lasts])
        names = _text(own, ",null,null,null")
        if self._several:
            stems, ranks = pc.utf8_slice_codeunits(own, 0, -1), columns["agent"][lasts]
            agents = _quoted(columns["agent_id"].take(lasts))
            names = _text(stems, "-", ranks, '",', agents, ",null,", own)
        agents = _text(
            *('{"names":{"$tuple":[', names, ']},"spaces":0,"given":[true,true],"t":0'),
            *(',"steps":', columns["t"][lasts] + 1),
            *(',"outputs":{"$tuple":', json.dumps([LOGP] * (LOGP in columns)), "}"),
            *(',"rows":[{"status":', steps.status[steps.rows[lasts]]),
            *(',"tick":', steps.new_tick[lasts], ',"rewards":0.0,"infos":', infos, "}]}"),
        )
        (reward,), codes = block.values["reward"].values(), block.episode[rows]
        early = ~steps.acted & (np.nan_to_num(reward) != 0) & np.isin(block.episode, codes)
        who, ticks = _quoted(self._agents.take(block.agent[early])), steps.tick[early].clip(1)
        uncredited = _text('{"$tuple":[', ticks, ",", who, ",", reward[early], "]}")
        clock = _text('{"$tuple":[0,', steps.last_tick[rows], ",0,true]}")
        terminated = steps.episode_end[rows] == TERMINATED
        return _text(
            *('{"id_":', ids, ',"agents":', _lists(agents, episode[lasts], len(rows))),
            *(',"end":{"$tuple":[', terminated, ",", ~terminated, "]}"),
            *(',"clock":', clock if self._several else "null", ',"custom_data":{},"uncredited":'),
            *(_lists(uncredited, codes.searchsorted(block.episode[early]), len(rows)), "}"),
        )


def _infos(numbers: Mapping[str, Array], have: Array, masks: Any, rows: Array) -> Any:
    """[R] objects with the `numbers` [R] where they `have` them, and with `masks[rows]`."""
    if masks is None and not numbers:
        return pa.nulls(len(rows), pa.string())
    entries = (_text(f"{json.dumps(name)}:", each, ",") for name, each in numbers.items())
    parts = [pc.if_else(have, each, "") for each in entries]
    if masks is not None:
        characters = np.full((len(rows), 2 * masks.shape[1]), ord(","), np.uint8)
        characters[:, ::2], characters[:, -1] = masks[rows] + ord("0"), ord("]")
        parts += [f'"{MASK}":[', characters.view(f"S{characters.shape[1]}")[:, 0]]
    return _text("{", pc.utf8_rtrim(_text(*parts), ","), "}")


def _text(*parts: Any) -> Any:
    """Join texts, and arrays of numbers, flags or texts, row by row."""
    texts = (x if isinstance(x, str) else pa.array(x).cast(pa.string()) for x in parts)
    return pc.binary_join_element_wise(*texts, "")


def _lists(texts: Any, owners: Array, count: int) -> Any:
    """`count` JSON lists. `owners` is sorted, and says to which each of `texts` belongs."""
    offsets = owners.searchsorted(np.arange(count + 1)).astype(np.int32)
    return _text("[", pc.binary_join(pa.ListArray.from_arrays(offsets, texts), ","), "]")


def _quoted(texts: Any) -> Any:
    if pc.any(pc.match_substring_regex(texts, r'[\x00-\x1f"\\]')).as_py():
        return pa.array(map(json.dumps, texts.to_pylist()), pa.string())
    return _text('"', texts, '"')
