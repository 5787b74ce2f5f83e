"""One environment object plays one episode at a time, so it cannot be in two places at once."""

import gc
import inspect
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from gymnasium.vector import VectorEnv

from everyturn.core.envs.game import Game
from everyturn.errors import UsageError

_REMEDY = (
    "The env function must return a new environment each time, with nothing shared inside its "
    "wrappers or through env_args: env=lambda: MyWrapper(MyEnv())."
)
_SPACES = ("observation_space", "observation_spaces", "get_observation_space", "possible_agents")
_MOST_ITEMS = 100  # that are looked at in one attribute, which may be a large table


def layers(env: Any) -> Iterator[Any]:
    """`env` and the environments inside it, by the usual names. An OpenSpiel game has none."""
    waiting, seen = [env], set()
    while waiting:
        layer = waiting.pop()
        if id(layer) not in seen and _holds_an_episode(layer):
            seen.add(id(layer))
            yield layer
            fields = getattr(layer, "__dict__", {})
            waiting += [getattr(layer, "unwrapped", None), fields.get("env"), fields.get("aec_env")]
            if isinstance(fields.get("envs"), list | tuple):
                waiting += fields["envs"]


def parts(env: Any, args: Collection[Any] = ()) -> list[Any]:
    """The `layers` of `env`, and of every environment that one of them holds under any name.

    What came from the constructor's `args` needs no spaces to count, as it goes to every copy.
    """
    given = {id(x) for value in args for x in _contents(value) if _holds_an_episode(x)}
    found: dict[int, Any] = {}
    waiting = [env]
    while waiting:
        for layer in layers(waiting.pop()):
            if id(layer) not in found:
                found[id(layer)] = layer
                for field in getattr(layer, "__dict__", {}).values():
                    held = _contents(field)
                    if not any(x is layer for x in held):  # or else it only lists the copies
                        waiting += (x for x in held if id(x) in given or _is_environment(x))
    return list(found.values())


def _contents(value: Any) -> list[Any]:
    """`value`, or the first items in its lists, tuples and dicts. A method stands for its owner."""
    queue, found = [value], []
    for each in queue:
        if isinstance(each, list | tuple | dict):
            items = each.values() if isinstance(each, dict) else each
            queue += itertools.islice(items, _MOST_ITEMS + 1 - len(queue))
        else:
            found.append(each.__self__ if inspect.ismethod(each) else each)
    return found


def _holds_an_episode(value: Any) -> bool:
    if isinstance(value, type):
        return False
    return hasattr(value, "reset") and (hasattr(value, "step") or isinstance(value, Game))


def _is_environment(value: Any) -> bool:
    """A schedule or a bot may have reset() and step() too, and be shared on purpose."""
    if not _holds_an_episode(value):
        return False
    return isinstance(value, Game) or any(hasattr(value, name) for name in _SPACES)


class EnvsInUse:
    """The sole right to step some environments, from `take` until it is released or dropped."""

    def __init__(self, envs: Iterable[Any] = (), args: Collection[Any] = ()) -> None:
        self._objects: dict[int, Any] = {}
        for env in envs:
            self.add(env, args)

    def add(self, env: Any, args: Collection[Any] = ()) -> None:
        """Refuse `env` if it shares a part with an earlier one, or its own copies share one."""
        for part in parts(env, args):
            if id(part) in self._objects:
                raise UsageError(f"Two environments share one {type(part).__name__}. {_REMEDY}")
            if isinstance(part, VectorEnv):
                EnvsInUse(vars(part).get("envs", ()), args)
            self._objects[id(part)] = part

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


def require_unused(env: Any) -> None:
    """For code that resets or steps `env` before a collector has taken its lease."""
    EnvsInUse([env]).take()  # it is dropped at once


_HOLDERS: weakref.WeakValueDictionary[int, EnvsInUse] = weakref.WeakValueDictionary()
