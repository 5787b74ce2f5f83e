"""One environment object plays one episode at a time, so it cannot be in two places at once."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from gymnasium.vector import VectorEnv

from everyturn.errors import UsageError

_REMEDY = (
    "The env function must return a new environment each time, with nothing shared inside its "
    "wrappers: env=lambda: MyWrapper(MyEnv())."
)


def layers(env: Any) -> Iterator[Any]:
    """`env` and every environment inside it. An OpenSpiel game holds no episode, and has none."""
    waiting, seen = [env], set()
    while waiting:
        layer = waiting.pop()
        if id(layer) not in seen and hasattr(layer, "reset") and hasattr(layer, "step"):
            seen.add(id(layer))
            yield layer
            fields = getattr(layer, "__dict__", {})
            waiting += [getattr(layer, "unwrapped", None), fields.get("env"), fields.get("aec_env")]
            if isinstance(fields.get("envs"), list | tuple):
                waiting += fields["envs"]


def require_distinct(envs: Iterable[Any]) -> None:
    """Refuse `envs` if two of them, or two parts of a vector environment, share an object."""
    seen: dict[int, Any] = {}
    for env in envs:
        if isinstance(env, VectorEnv):
            require_distinct(getattr(env.unwrapped, "envs", ()))
        for layer in layers(env):
            if id(layer) in seen:
                raise UsageError(f"Two environments share one {type(layer).__name__}. {_REMEDY}")
            seen[id(layer)] = layer


class Lease:
    """The sole right to step `envs`, from `take` until it is released or garbage collected."""

    def __init__(self, envs: Iterable[Any]) -> None:
        self._objects = {id(layer): layer for env in envs for layer in layers(env)}

    def contested(self) -> bool:
        """Whether another lease holds one of the objects."""

        def held() -> bool:
            return any(_HOLDERS.get(key, self) is not self for key in self._objects)

        if held():
            gc.collect()  # a runner that was dropped may linger in a reference cycle
        return held()

    def take(self) -> None:
        if self.contested():
            raise UsageError(
                "This environment object is in use by another runner or trainer, or by the "
                f"training that is being evaluated. {_REMEDY} To reuse the object, close() its "
                "other user first."
            )
        _HOLDERS.update(dict.fromkeys(self._objects, self))

    def release(self) -> None:
        for key in self._objects:
            if _HOLDERS.get(key) is self:
                del _HOLDERS[key]


_HOLDERS: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
