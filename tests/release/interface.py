"""The public names, members, arguments, settings and flags, each as one line of text."""

import inspect
import json

import typer

import everyturn as et
from everyturn import toolkit as tk
from everyturn.parts.cli.main import app

SETTINGS_OF_ONE_START = {"out": None, "overwrite": False, "ray_address": None}
NOT_IN_THE_MANUAL = "get_agents_that_stepped get_duration_s get_truncateds is_numpy is_reset"


def arguments_of(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({each.name})"
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{name}({each.name} at {place})"
            if each.default is not each.empty:
                yield f"{name}({each.name}={each.default!r})"


def examples(scratch):
    """An object of each public kind, with the members that the manual lists; None is all."""
    with et.Trainer("CartPole-v1") as trainer, et.Runner("CartPole-v1") as runner:
        trainer.save(scratch / "run")
        rollout = runner.sample(2)
    return {
        "Trainer": (trainer, "train evaluate call_envs save load policy pipelines close __enter__"),
        "Runner": (runner, "sample close num_envs __enter__"),
        "ReplayBuffer": (et.ReplayBuffer(), "add sample update_priorities __len__"),
        "View": (et.View(), "column path shift fill"),
        "SingleAgentEpisode": (et.SingleAgentEpisode(), None),
        "MultiAgentEpisode": (et.MultiAgentEpisode(), None),
        "rollout": (rollout, "batch episodes env_steps agent_steps"),
        "policy": (
            et.load_policy(scratch / "run"),
            "reset act act_batch values probabilities search search_batch export "
            "observation_space action_space",
        ),
        "dataset": (
            et.write_dataset(rollout, scratch / "data"),
            "agent_steps spaces env_id __len__ __iter__",
        ),
    }


def lines(scratch):
    for name in et.__all__:
        yield name
        if name != "UsageError":
            yield from arguments_of(name, getattr(et, name))
    yield from (f"tk.{name}" for name in tk.__all__)
    for name in ("Rollouts", "Replay", "Offline", "gae", "n_step", "td_lambda", "vtrace"):
        yield from arguments_of(f"tk.{name}", getattr(tk, name))
    for kind, (example, listed) in examples(scratch).items():
        public = {each for each in dir(example) if each[0] != "_"} - {*NOT_IN_THE_MANUAL.split()}
        for name in listed.split() if listed else sorted(public):
            member = getattr(example, name)
            yield f"{kind}.{name}"
            if inspect.ismethod(member) and name[0] != "_":
                yield from arguments_of(f"{kind}.{name}", member)
    settings = json.loads((scratch / "run" / "settings.json").read_text())["settings"]
    et.Trainer("CartPole-v1", **SETTINGS_OF_ONE_START).close()
    for name, default in (settings | SETTINGS_OF_ONE_START).items():
        yield f"Trainer({name}={default!r})"
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        yield (usage := f"everyturn {name}".strip())
        for place, each in enumerate(command.params):
            flags = [*each.opts, *each.secondary_opts]
            for flag in flags if flags[0].startswith("-") else [f"argument {place}"]:
                yield f"{usage} {flag}"
                if not each.required and each.default is not None:
                    yield f"{usage} {flag}={each.default}"
