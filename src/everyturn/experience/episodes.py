"""The pickled states of release 0.1 name classes in this package, where the episodes were."""

import sys
from typing import Any

from everyturn.episodes import multi, single
from everyturn.episodes.agent_log import AgentLog
from everyturn.episodes.row_dicts import from_rows
from everyturn.storage import format1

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
