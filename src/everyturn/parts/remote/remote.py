"""An environment whose simulators run in other processes, in any language."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from gymnasium import Space

from everyturn.core.envs.tick import Agent
from everyturn.errors import UsageError
from everyturn.parts.remote.envs import MAX_CLIENTS, Clients, RemoteEnvs
from everyturn.parts.remote.server import PORT, Address

Spaces: TypeAlias = Space[Any] | Mapping[Agent, Space[Any]]


class Remote:
    """An environment whose episodes are played by [clients in other processes](remote.md).

    Each space is one for all agents, or a dict by agent. With such a dict, or a list of `agents`,
    any other id is refused. The trainer listens at `host` and `port` until it closes, and the port
    0 picks a free one. Any host but loopback needs a `token`, which is by default the variable
    `EVERYTURN_TOKEN`. Up to `max_clients` episodes run at once, and one that sends nothing for
    `timeout` seconds is given up.
    """

    def __init__(
        self,
        observation_space: Spaces,
        action_space: Spaces,
        *,
        agents: Sequence[Agent] | None = None,
        host: str = "127.0.0.1",
        port: int = PORT,
        token: str | None = None,
        max_clients: int = MAX_CLIENTS,
        timeout: float = 60.0,
    ) -> None:
        self._spaces = {"observation_space": observation_space, "action_space": action_space}
        by_agent = (x for x in self._spaces.values() if not isinstance(x, Space))
        ids = agents or next((x for x in by_agent if isinstance(x, Mapping)), ())
        if isinstance(ids, str) or not all(type(each) in (str, int) for each in ids):
            raise UsageError(f"A Remote's agents are a list of texts or integers, not {ids!r:.80}.")
        address, self.__name__ = Address(host, port, token), "Remote"
        self._clients = Clients(address, self._spaces_of, list(ids), max_clients, timeout)
        for agent in ids or [None]:
            self._spaces_of(agent)

    @property
    def url(self) -> str:
        """Where clients connect. With `port=0`, read it after the trainer is made."""
        return self._clients.address.url

    def __call__(self, config: Any) -> "Remote":
        if config or config.num_workers:
            raise UsageError(
                "A Remote's simulators run in its clients, so it takes no env_args= and no "
                "workers=. To use more cores, start more clients."
            )
        return self

    def _envs(self, keep_infos: bool, patience: int, processes: int) -> RemoteEnvs:
        if processes:
            raise UsageError("A Remote takes no processes=. To use more cores, start more clients.")
        return RemoteEnvs(self._clients, keep_infos, patience)

    def _spaces_of(self, agent: Agent) -> Any:
        found = []
        for name, given in self._spaces.items():
            plain = isinstance(given, Space) or not isinstance(given, Mapping)
            found.append(given if plain else given.get(agent))  # type: ignore[union-attr]
            if not isinstance(found[-1], Space):
                whose = "" if agent is None else f" for agent {agent!r}"
                raise UsageError(f"The {name}{whose} is {found[-1]!r:.60}, not a Gymnasium space.")
        return tuple(found)
