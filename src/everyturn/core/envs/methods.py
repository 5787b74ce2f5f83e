"""Calls of an environment's own methods."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from gymnasium.vector import VectorEnv

from everyturn.core.envs.sharing import layers
from everyturn.errors import UsageError, suggest


class MethodCall(NamedTuple):
    """With the `purpose` "ask", an answer only says whether the name is that of a method.

    With "catch up", it repeats an earlier call for a new environment, which has had no reset yet.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    purpose: Literal["call", "ask", "catch up"] = "call"

    def __str__(self) -> str:
        shown = [f"{each!r:.60}" for each in (self.name, *self.args)]
        shown += [f"{key}={each!r:.60}" for key, each in self.kwargs.items()]
        return f"call_envs({', '.join(shown)})"

    def answers(self, env: Any) -> list[Any]:
        """Of the outermost wrapper that has the name, or of each part of a vector environment."""
        try:
            return self._answers(env)
        except Exception as error:
            if self.purpose != "catch up":
                raise
            raise UsageError(
                f"A new environment could not repeat {self} before its first reset, so it would "
                f"not be the one that the run trained on: {error!r}. Load the run, and make the "
                "calls that matter again."
            ) from error

    def _answers(self, env: Any) -> list[Any]:
        for layer in (env, *layers(env)):
            if hasattr(layer, self.name):
                found = getattr(layer, self.name)
                if self.purpose == "ask":
                    return [callable(found)]
                if not callable(found) and (self.args or self.kwargs):
                    raise UsageError(
                        f"The environment's {self.name} is an attribute ({found!r:.60}), so it "
                        'takes no arguments. To set it, call "set_wrapper_attr" with '
                        f'"{self.name}" and the value, or a method of your own.'
                    )
                return [found(*self.args, **self.kwargs) if callable(found) else found]
            # An unknown name would end the subprocesses of an AsyncVectorEnv.
            has_parts = isinstance(layer, VectorEnv) and hasattr(layer, "env_fns")
            if has_parts and all(layer.call("has_wrapper_attr", self.name)):
                if self.purpose == "ask":
                    return [True]  # it cannot tell, and reading again does no harm
                return list(layer.call(self.name, *self.args, **self.kwargs))
        known = {x for layer in (env, *layers(env)) for x in dir(layer) if x[0] != "_"}
        hint = suggest(self.name, known)
        raise UsageError(f"The environment has no method {self.name!r}. {hint}")


def attribute_of(env: Any, name: str) -> Any:
    """That of the outermost wrapper that has it, or None."""
    return next((getattr(x, name) for x in (env, *layers(env)) if hasattr(x, name)), None)
