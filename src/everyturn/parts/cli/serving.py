"""The command `serve`."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from everyturn.parts.cli.config import own_code
from everyturn.parts.cli.display import say


def serve(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    log: Annotated[Path | None, Option(help="A dataset to add the decisions to.")] = None,
    epsilon: Annotated[
        float, Option(help="How likely each discrete entry of the greedy action is to be random.")
    ] = 0.0,
    noise: Annotated[
        float, Option(help="The deviation of noise on Box entries, as a share of half their range.")
    ] = 0.0,
    explore: Annotated[
        bool | None,
        Option("--explore/--greedy", help="Whether policies sample. By default their run says."),
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Take up each newer checkpoint in DIR.")
    ] = False,
    host: Annotated[str, Option(help="Any but loopback needs EVERYTURN_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.")] = 7878,
    max_clients: Annotated[int, Option(help="How many episodes may run at once.")] = 256,
    timeout: Annotated[float, Option(help="Seconds after which a silent episode is lost.")] = 600.0,
    seed: Annotated[int | None, Option(help="The seed of the episodes and the draws.")] = None,
    name: Annotated[str | None, Option(help="One of the run's policies, for all agents.")] = None,
    code: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=MODULE:NAME", help="Your own algorithm, model or connectors."),
    ] = None,
) -> None:
    """Answer other programs over HTTP with a run's policy, until Ctrl-C."""
    from everyturn.parts.remote.server import Address

    address = Address(host, port)
    from everyturn.parts.remote.service import Service

    service = Service(
        folder,
        address,
        name=name,
        code=own_code(code),
        log=log,
        explore=explore,
        epsilon=epsilon,
        noise=noise,
        follow=follow,
        seed=seed,
        max_clients=max_clients,
        timeout=timeout,
        say=say,
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: service.stopping.set())
    say(f"Serving {folder} at {address.url}")
    service.run()
