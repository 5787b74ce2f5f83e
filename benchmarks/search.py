"""The speed of search: python -m benchmarks.search [mctx] [games] [threads]

mctx: both search the same positions of Connect Four on one core, with the same weights of
AlphaZero's default network for a game that declares no lines, without noise and without tie values,
which mctx lacks. So they should also choose the same moves.
games: AlphaZero's training on the example's Dots and Boxes, beside the built-in Connect Four.
threads: one search on two threads, beside two processes that each search on one.

The systems take turns in short slices, so that a drift in the machine's speed hits all alike.
"""

import argparse
import multiprocessing
import os
import time
from importlib import metadata
from statistics import median

import numpy as np
import torch

import everyturn as et
from benchmarks.speed import SLICES, ratio_of
from everyturn.parts.games.connect_four import ConnectFour
from everyturn.parts.search.making import positions_of
from examples.dots_and_boxes import DotsAndBoxes

FOUR, SLICE_SECONDS = "everyturn:connect_four", 0.1


def rate_of(system):
    """Over one slice, in CPU time. A call of `system` returns the work that it did."""
    start, work = time.process_time(), 0
    while time.process_time() - start < SLICE_SECONDS:
        work += system()
    return work / (time.process_time() - start)


def compare(title, systems, rate=rate_of):
    """Prints each system's rate, and its ratio to the first with a 95% interval."""
    rates = {name: [] for name in systems}
    for _ in range(SLICES):
        for name, system in systems.items():
            rates[name].append(rate(system))
    base = next(iter(systems))
    print(title)
    for name, own in rates.items():
        ratio, low, high = ratio_of(np.divide(own, rates[base]))
        print(
            f"  {name:34}{median(own):10,.0f}/s{ratio:7.2f} x ({low:.2f} to {high:.2f})", flush=True
        )


def openings(count, moves=6):
    """The columns [count, moves]. No game ends within 6 moves."""
    return np.random.default_rng(0).integers(7, size=(moves, count)).T


@et.compiled
class PlainFour(ConnectFour):
    """It gets the same network as pgx's game, which declares no lines."""

    stones_in_a_row = None


def policy_for(env, compile=None):
    policy = et.Trainer(env, et.AlphaZero(tie_gamma=1), seed=0, compile=compile).policy()._actor
    head = policy.network.average[-1]
    head.weight0[:, 8] = -head.weight0[:, 7]  # mctx has one value, which the other player loses
    return policy


def searching(policy, positions, simulations):
    """A function that gives the moves. It has run often enough to be compiled by default."""
    rng = np.random.default_rng(0)
    for _ in range(1 + 70_000 // (len(positions.rows) * simulations)):
        policy.search(positions, rng, simulations)
    return lambda: policy.search(positions, rng, simulations).action


def counted(search, simulations):
    return lambda: len(search()) * simulations


def jax_network(network):
    """The weights that play, as a function from observations to logits and the mover's value."""
    import jax
    import jax.numpy as jnp

    tensors = [jnp.asarray(each.numpy()) for each in network.average.parameters()]

    def forward(obs):
        weights = iter(tensors)

        def linear(x):
            return x @ next(weights).T + next(weights)

        x = jax.nn.relu(linear(obs.reshape(len(obs), -1).astype(jnp.float32)))
        for _ in range(et.AlphaZero().blocks):
            normal = jax.nn.standardize(x, epsilon=1e-5) * next(weights) + next(weights)
            x += linear(jax.nn.relu(linear(normal)))
        outputs = jax.nn.relu(x) @ next(weights) + next(weights)
        return outputs[:, :7], jnp.tanh(outputs[:, 7])

    return forward


def mctx_search(game, forward, simulations, gamma):
    import jax
    import jax.numpy as jnp
    import mctx

    def judged(states):
        logits, values = forward(states.observation)
        return jnp.where(states.legal_action_mask, logits, jnp.finfo(logits.dtype).min), values

    def expand(_, key, actions, before):
        states = jax.vmap(game.step)(before, actions)
        logits, values = judged(states)
        rewards = states.rewards[jnp.arange(len(actions)), before.current_player]
        going = ~states.terminated
        step = mctx.RecurrentFnOutput(
            reward=rewards, discount=-gamma * going, prior_logits=logits, value=values * going
        )
        return step, states

    @jax.jit
    def search(states):
        logits, values = judged(states)
        root = mctx.RootFnOutput(prior_logits=logits, value=values, embedding=states)
        options = {"invalid_actions": ~states.legal_action_mask, "gumbel_scale": 0.0}
        key = jax.random.PRNGKey(0)
        return mctx.gumbel_muzero_policy(None, key, root, expand, simulations, **options).action

    return search


def beside_mctx(options):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # JAX sizes its thread pool when it starts
    import jax
    import pgx

    game, columns = pgx.make("connect_four"), openings(options.games)
    states = jax.vmap(game.init)(jax.random.split(jax.random.PRNGKey(0), options.games))
    step = jax.jit(jax.vmap(game.step))
    for actions in columns.T:
        states = step(states, actions)
    arrays = jax.tree.map(np.asarray, states)
    of_pgx = positions_of([jax.tree.map(lambda x, i=i: x[i], arrays) for i in range(options.games)])
    own = positions_of(columns.tolist())
    ours = {
        "everyturn": (policy_for(PlainFour), own),
        "everyturn, compile=False": (policy_for(PlainFour, False), own),
        "everyturn on pgx": (policy_for("pgx:connect_four"), of_pgx),
        "everyturn on pgx, compile=False": (policy_for("pgx:connect_four", False), of_pgx),
    }
    forward = jax_network(ours["everyturn"][0].network)
    print(f"mctx {metadata.version('mctx')}, JAX {jax.__version__}, {options.games} games")
    for count in options.simulations:
        theirs = mctx_search(game, forward, count, et.AlphaZero().gamma)
        systems = {"mctx": lambda theirs=theirs: np.asarray(theirs(states))}
        systems |= {name: searching(*each, count) for name, each in ours.items()}
        moves = np.array([search() for search in systems.values()])
        same = (moves == moves[0]).all(axis=0).mean()
        title = f"{count} simulations; all choose the same move in {same:.1%} of the positions"
        compare(title, {name: counted(search, count) for name, search in systems.items()})
    os.sched_setaffinity(0, cores)


def beside_the_built_in_game(_):
    def training(env):
        trainer, steps = et.Trainer(env, et.AlphaZero(), threads=1, seed=0), 4096
        trainer.train(60_000)  # which fills the buffer, and compiles
        return lambda: trainer.train(steps) and steps

    games = {"Connect Four": FOUR, "Dots and Boxes": DotsAndBoxes}
    compare("Moves of training", {name: training(env) for name, env in games.items()})


def search_when_asked(pipe, games):
    """Answers each message with the simulations a second that it made until the time `end`."""
    torch.set_num_threads(1)
    policy, positions = policy_for(FOUR), positions_of(openings(games).tolist())
    searching(policy, positions, 16)
    pipe.send(0)
    while message := pipe.recv():
        (simulations, threads, end), work = message, 0
        torch.set_num_threads(threads)
        began, rng = time.monotonic(), np.random.default_rng(0)
        while time.monotonic() < end:
            work += len(policy.search(positions, rng, simulations).action) * simulations
        pipe.send(work / (time.monotonic() - began))


def on_two_threads(options):
    context, pipes = multiprocessing.get_context("spawn"), []
    for _ in range(2):
        ours, theirs = context.Pipe()
        context.Process(target=search_when_asked, args=(theirs, options.games), daemon=True).start()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()

    def rate(system):
        (simulations, processes, threads), end = system, time.monotonic() + 3 * SLICE_SECONDS
        for pipe in pipes[:processes]:
            pipe.send((simulations, threads, end))
        return sum(pipe.recv() for pipe in pipes[:processes])

    for count in options.simulations:
        shapes = {"two processes": (2, 1), "two threads": (1, 2), "one thread": (1, 1)}
        title = f"{count} simulations, by the wall clock, at a load of {os.getloadavg()[0]:.1f}"
        compare(title, {name: (count, *each) for name, each in shapes.items()}, rate)
    for pipe in pipes:
        pipe.send(None)


def main():
    parts = {"mctx": beside_mctx, "games": beside_the_built_in_game, "threads": on_two_threads}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--games", type=int, default=256, help="searched at once")
    parser.add_argument("--simulations", type=int, nargs="+", default=[16, 64, 256])
    options = parser.parse_args()
    if unknown := {*options.parts} - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    torch.set_num_threads(1)
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
