"""Calls of an environment's own methods."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium.vector import VectorEnv

from everyturn.envs.sharing import layers
from everyturn.errors import UsageError, suggest


class MethodCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def answers(self, env: Any) -> list[Any]:
        """Of the outermost wrapper that has the name, or of each part of a vector environment."""
        for layer in (env, *layers(env)):
            if hasattr(layer, self.name):
                found = getattr(layer, self.name)
                if not callable(found) and (self.args or self.kwargs):
                    raise UsageError(f"The environment's {self.name} is {found!r:.60}, no method.")
                return [found(*self.args, **self.kwargs) if callable(found) else found]
            # An unknown name would end the subprocesses of an AsyncVectorEnv.
            has_parts = isinstance(layer, VectorEnv) and hasattr(layer, "env_fns")
            if has_parts and all(layer.call("has_wrapper_attr", self.name)):
                return list(layer.call(self.name, *self.args, **self.kwargs))
        known = {x for layer in (env, *layers(env)) for x in dir(layer) if x[0] != "_"}
        raise UsageError(
            f"The environment has no method {self.name!r}. {suggest(self.name, known)}"
        )


def attribute_of(env: Any, name: str) -> Any:
    """That of the outermost wrapper that has it, or None."""
    return next((getattr(x, name) for x in (env, *layers(env)) if hasattr(x, name)), None)
