"""Simulations a second beside mctx, on one core: python -m benchmarks.search

Both search the same positions of pgx's Connect Four with the same weights of AlphaZero's default
network, without noise and without tie values, which mctx lacks. So they should also choose the
same moves.
"""

# ruff: noqa: E402
import argparse
import os
import time
from importlib import metadata
from statistics import median

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # JAX sizes its thread pool on import

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pgx
import torch

import everyturn as et
from everyturn.parts.search.making import positions_of

GAME = pgx.make("connect_four")


def jax_network(network):
    """The weights that play, as a function from observations to logits and the mover's value."""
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


def mctx_search(forward, simulations, gamma):
    def judged(states):
        logits, values = forward(states.observation)
        return jnp.where(states.legal_action_mask, logits, jnp.finfo(logits.dtype).min), values

    def expand(_, key, actions, before):
        states = jax.vmap(GAME.step)(before, actions)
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


def openings(count, moves=6):
    """No game ends within 6 moves."""
    states = jax.vmap(GAME.init)(jax.random.split(jax.random.PRNGKey(0), count))
    step = jax.jit(jax.vmap(GAME.step))
    for actions in np.random.default_rng(0).integers(7, size=(moves, count)):
        states = step(states, actions)
    return states


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--games", type=int, default=256, help="searched at once")
    parser.add_argument("--simulations", type=int, nargs="+", default=[16, 64, 256])
    options = parser.parse_args()
    torch.set_num_threads(1)
    algorithm, states = et.AlphaZero(tie_gamma=1), openings(options.games)
    policy = et.Trainer("pgx:connect_four", algorithm).policy()._actor
    head = policy.network.average[-1]
    head.weight0[:, 8] = -head.weight0[:, 7]  # mctx has one value, which the other player loses
    arrays = jax.tree.map(np.asarray, states)
    rows = [jax.tree.map(lambda x, i=i: x[i], arrays) for i in range(options.games)]
    positions, rng = positions_of(rows), np.random.default_rng(0)

    print(f"mctx {metadata.version('mctx')}, JAX {jax.__version__}, {options.games} games")
    for count in options.simulations:
        theirs = mctx_search(jax_network(policy.network), count, algorithm.gamma)
        systems = {
            "everyturn": lambda count=count: policy.search(positions, rng, count).action,
            "mctx": lambda theirs=theirs: np.asarray(theirs(states)),
        }
        agreement = np.equal(*(search() for search in systems.values())).mean()  # compiles both
        rates = {name: [] for name in systems}
        for _ in range(5):
            for name, search in systems.items():
                start = time.process_time()
                search()
                rates[name].append(options.games * count / (time.process_time() - start))
        ours, peer = map(median, rates.values())
        print(
            f"{count:4} simulations: everyturn {ours:,.0f} a second, mctx {peer:,.0f}, "
            f"{ours / peer:.1f}x; {agreement:.1%} of the moves are the same"
        )


if __name__ == "__main__":
    main()
