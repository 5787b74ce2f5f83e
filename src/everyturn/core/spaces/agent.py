"""The pair of spaces that an agent has."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from everyturn.core.spaces.changing import changing_leaves, check_changing
from everyturn.core.spaces.codec import signature
from everyturn.core.spaces.layout import Array, BadValueError, Layout, Space, Tree
from everyturn.core.spaces.masks import MASK, Masks


class AgentSpaces:
    """An observation space and an action space. Equal pairs have an equal `key`."""

    def __init__(self, obs: Space, actions: Space) -> None:
        self.obs, self.actions = Layout(obs), Layout(actions)
        self.masks = Masks(self.obs, self.actions)
        self.key, self.outline = signature(obs, actions, contents=True), signature(obs, actions)
        self.changing = changing_leaves(self.obs)

    def fits(self, other: "AgentSpaces") -> bool:
        """Whether they are equal, as far as a stored pair tells what its sets and graphs hold."""
        return self.key in (other.key, other.outline) or self.outline == other.key

    @staticmethod
    def shared(obs: Space, actions: Space) -> "AgentSpaces":
        """One object for all equal pairs that are in use."""
        key = signature(obs, actions, contents=True)
        return _IN_USE.get(key) or _IN_USE.setdefault(key, AgentSpaces(obs, actions))

    def __repr__(self) -> str:
        return f"observations {_shown(self.obs.space)} and actions {_shown(self.actions.space)}"

    def stack(self, observations: Sequence[Tree] | Tree, batched: bool = False) -> list[Array]:
        """N observations, or one batch of them, as a checked array [N, ...] per leaf."""
        try:
            if batched:
                parts = zip(self.obs.leaves, self.obs.split(observations), strict=True)
                columns = [leaf.column(part) for leaf, part in parts]
            else:
                columns = self.obs.stack(observations)
            if self.changing:
                check_changing(self.changing, columns)
            return columns
        except BadValueError as error:
            raise error.within("obs") from None

    def legal(
        self, obs: Sequence[Array], infos: Sequence[Mapping[str, Any]], must_act: Any = True
    ) -> Array | None:
        """The checked masks [N, width] of stacked observations; None where there are none."""
        try:
            masks = self.masks.read(obs, infos, must_act)
            if masks is not None:
                self.masks.check(masks, must_act)
        except BadValueError as error:
            raise error.within(MASK) from None
        return masks


def _shown(space: Space | None) -> str:
    columns = getattr(space, "_table", {}).get("columns", ())
    names = ", ".join(f"{each['name']} {each['labels'] or ''}".strip() for each in columns)
    return f"{space} from the columns {names:.500}" if columns else str(space)


_IN_USE: weakref.WeakValueDictionary[str, AgentSpaces] = weakref.WeakValueDictionary()
