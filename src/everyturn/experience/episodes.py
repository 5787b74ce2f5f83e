"""Where release 0.1 had the episodes. Its programs and its pickled states name this path."""

import sys
from typing import Any

from everyturn.episodes import multi, single
from everyturn.episodes.agent_log import AgentLog
from everyturn.episodes.records import to_batch as to_batch
from everyturn.episodes.row_dicts import from_rows
from everyturn.storage import format1

SingleAgentEpisode, MultiAgentEpisode = single.SingleAgentEpisode, multi.MultiAgentEpisode
sys.modules[f"{__name__}.single"], sys.modules[f"{__name__}.multi"] = single, multi
sys.modules[f"{__name__}.chain"] = sys.modules[__name__]


class Chain(AgentLog):
    """That release kept an agent's rows as a list for each column."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        lists = {name: each[1:] for name, each in state.items() if isinstance(each, list)}
        rows = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        first, t = state["first"], state["t"][0] + state["first"]
        rows = format1.rows(rows, state["ended"])
        vars(self).update(vars(from_rows(rows, first, t, state["keys"])))
