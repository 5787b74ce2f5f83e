"""AlphaZero as a user meets it: training, search at play time, stored runs and refusals."""

import copy
import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pyspiel
import pytest
import torch

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.models.policy import Policy
from tests.game_toys import Gamble, Nim, Roads, Tangle, started
from tests.parts.algorithms.test_conformance import cluster  # noqa: F401

FOUR = "everyturn:connect_four"
SAMPLE = Path(__file__).parents[2] / "samples" / "checkpoint-v2-alphazero"
STORED_WEIGHTS = [0.0052, 0.0058, 0.0049, 0.9654, 0.0053, 0.0082, 0.0052]
SMALL = {"simulations": 4, "width": 16, "blocks": 1, "batch_size": 32, "train_every": 64}
SMALL["updates"] = 2


def trained(env=FOUR, steps=512, kind=et.AlphaZero, options=None, **settings):
    trainer = et.Trainer(env, kind(**SMALL | settings), **{"num_envs": 8} | (options or {}))
    trainer.train(steps)
    return trainer


def weights_of(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.policy()._policy.network.parameters())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trained(channels=4).save(folder := tmp_path_factory.mktemp("four"))
    return folder


def test_the_bare_network_learns_nim():
    settings = {"simulations": 16, "width": 32, "updates": 4, "batch_size": 64, "random_moves": 3}
    policy = trained(Nim, 5000, options={"num_envs": 64}, **settings).policy()
    for stones in (1, 2, 3, 5, 6, 7, 9, 10):
        obs = {"observation": np.eye(11, dtype="f4")[stones], "action_mask": np.arange(3) < stones}
        assert policy.act(obs) + 1 == stones % 4


@pytest.mark.parametrize("env", ["openspiel:pig(winscore=10)", "pgx:tic_tac_toe", Gamble, Tangle])
def test_it_trains_and_searches_on_each_kind_of_game(env):
    trainer = trained(env, 256)
    metrics = trainer.train(0)["policies"]["policy"]
    assert metrics["updates"] > 0
    assert metrics["value_loss"] > 0
    assert trainer.evaluate(3, simulations=4)["episodes"] == 3


def test_the_targets_for_values():
    # Rows 0 to 2 are one player's game, which it wins. Row 0 was in the random opening.
    # Row 3 is another game, which a time limit ends.
    batch = tk.Steps(
        rewards=torch.tensor([0.0, 0, 4, 0]),
        discounts=torch.tensor([0.5, 0.5, 0, 0.5]),
        continues=torch.tensor([True, True, False, False]),
        opening=torch.tensor([True, False, False, False]),
        search_values=torch.tensor([[1.0, 9], [2, 9], [0, 9], [8, 9]]),
    )
    algorithm = et.AlphaZero(td_lambda=0.5, tie_gamma=1)
    own = [1, (2 + 0.5 * 2) / 2, (0 + 4) / 2, (8 + 0.5 * 8) / 2]
    for env, other in ((Nim, [-each for each in own]), (Tangle, [9] * 4)):
        net = trained(env, 0, tie_gamma=1).policy()._policy.network
        with torch.no_grad():
            assert algorithm.prepare(net, batch)["returns"].T.tolist() == [own, other]
        assert net.scale == 4


def test_the_targets_for_tie_values():
    # A player moves, and two moves later it moves again. The reply to that loses it the game.
    batch = tk.Steps(
        rewards=torch.tensor([0.0, -1]),
        discounts=torch.tensor([1.0, 0]),
        durations=torch.tensor([2, 2]),
        continues=torch.tensor([True, False]),
        opening=torch.tensor([False, False]),
        search_values=torch.zeros(2, 4),
    )
    net = trained(Nim, 0).policy()._policy.network
    returns = et.AlphaZero(td_lambda=1, tie_gamma=0.5).prepare(net, batch)["returns"]
    assert returns.tolist() == [[-1, 1, -(0.5**3), 0.5**3], [-1, 1, -0.5, 0.5]]

    # The same game for one player, who is paid 100 for a loss and 102 for a win.
    net = trained(Gamble, 0).policy()._policy.network
    net.cover(torch.tensor([102.0]))
    assert net.result_range == (-102, 102)  # one result has no range
    batch |= {"rewards": torch.tensor([0.0, 100]), "search_values": torch.zeros(2, 2)}
    returns = et.AlphaZero(td_lambda=1, tie_gamma=0.5).prepare(net, batch)["returns"]
    assert (net.result_range, net.origin, net.scale) == ((100, 102), 100, 2)
    assert returns.tolist() == [[100, 101 - 0.5**3], [100, 101 - 0.5]]
    batch["opening"][0] = True  # its target is what search found, which is no result of this game
    assert et.AlphaZero().prepare(net, batch)["returns"][0].tolist() == [100, 100]
    for weights in net.average.parameters():
        weights.zero_()
    obs = {"observation": torch.ones(1, 1), "action_mask": torch.ones(1, 2, dtype=torch.int8)}
    assert net(tk.Batch(inputs={"obs": obs}))[0, 2:].tolist() == [100, 100]


@pytest.mark.parametrize(
    ("roads", "best"),
    [
        ([(1, 0.85), (30, 1)], 1),  # a gamble worth 0.7, which 0.98 ** 29 = 0.56 would not beat
        ([(1, 0), (30, 1), (12, 1)], 2),  # both wins lie beyond the horizon of its search
    ],
)
def test_by_default_it_plays_for_the_result_and_then_for_speed(roads, best):
    settings = {"simulations": 8, "width": 32, "updates": 8, "random_moves": 2, "lr_decay": True}
    policy = trained(lambda: Roads(*roads), 6000, options={"num_envs": 32}, **settings).policy()
    assert policy.search(started(Roads(*roads)), 600 if best == 1 else 8).action == best


@pytest.mark.parametrize("num_envs", [16, 128])
def test_the_network_that_plays_follows_at_one_pace_in_rounds_of_any_size(num_envs):
    # With 128 copies, each round makes eight times the updates. The weights all but stand still.
    settings = {"train_every": 16, "tau": 0.1, "lr": 1e-12}
    trainer = trained(Gamble, 0, options={"num_envs": num_envs}, **settings)
    net = trainer._policy_set.policies["policy"].network
    playing, learning = (next(each.parameters()) for each in (net.average, net.learning))
    playing += 1
    assert trainer.train(256)["policies"]["policy"]["updates"] == 2 * 16
    assert (playing - learning).mean().item() == pytest.approx(0.9**16, rel=1e-3)


def test_search_measures_ties_against_the_results_that_training_has_seen():
    game = started(Roads((1, 0), (1, 1)))
    game.win, game.loss = 102, 100
    trainer = trained(lambda: copy.copy(game), 64)
    assert trainer._policy_set.policies["policy"].network.result_range == (100, 102)
    game.roads = [(2, 1), (2, 1)]
    # A move takes 2% of the win's lead over the middle, not of 102. One visit in 1,000 is a guess.
    found = trainer.policy().search(game, 2000)
    assert found.values - found.tie_values == pytest.approx([0.02], abs=0.01)


@pytest.mark.parametrize(("buffer_size", "paused"), [(1000, True), (2, False)])
def test_updates_wait_for_the_long_games_unless_the_buffer_is_full(buffer_size, paused):
    # Random openings send about half of 32 games down each road. A tick is a round of 2 updates.
    settings = {"train_every": 32, "buffer_size": buffer_size, "simulations": 2, "random_moves": 99}
    trainer = trained(lambda: Roads((1, 0), (40, 1)), 32 * 15, options={"num_envs": 32}, **settings)
    updates = [trainer.train(32 * x)["policies"]["policy"]["updates"] for x in (0, 20, 15, 1)]
    assert np.diff(updates)[[0, 2]].tolist() == [0 if paused else 40, 2]


def test_games_open_with_random_moves_of_every_length():
    lengths = []

    class Watched(et.AlphaZero):
        def prepare(self, net, batch):
            for game in set(batch["eps_id"]):
                rows = torch.from_numpy(batch["eps_id"] == game)
                lengths.append(int(batch["opening"][rows].sum()))
            searched = ~batch["opening"]
            assert batch["search_policy"].gather(1, batch["discrete"])[searched].min() > 0
            return super().prepare(net, batch)

    trained(kind=Watched, steps=2000, random_moves=4)
    assert set(lengths) == {0, 1, 2, 3, 4}


def test_the_loss_mirrors_the_board_with_its_mask_and_target():
    algorithm = et.AlphaZero(**SMALL)
    net, rng = trained().policy()._policy.network, torch.Generator().manual_seed(0)
    board = torch.randint(2, (1, 6, 7, 2), generator=rng)
    mask, goal = torch.arange(7)[None] > 1, torch.tensor([[0, 0, 0.5, 0.25, 0.25, 0, 0]])

    def losses(*rows):
        boards, masks, goals = map(torch.cat, zip(*rows, strict=True))
        batch = tk.Batch(inputs={"obs": {"observation": boards}}, action_mask=masks)
        batch |= {"search_policy": goals, "returns": torch.ones(2, 4), "weights": torch.ones(2)}
        return (
            algorithm.loss(net, batch, SimpleNamespace(every=lambda _: False))
            .metrics["policy_loss"]
            .tolist()
        )

    plain, mirrored = (board, mask, goal), (board.flip(2), mask.flip(1), goal.flip(1))
    first, second = losses(plain, plain)
    assert first != pytest.approx(second)
    assert losses(mirrored, mirrored) == pytest.approx([second, first])


def test_search_makes_an_untrained_policy_strong():
    trainer = trained("openspiel:tic_tac_toe", 0)
    bare = trainer.evaluate(60, "random")["win_rate"]
    assert trainer.evaluate(60, "random", simulations=100)["win_rate"] > bare + 0.15
    assert trainer.evaluate(20, "random", simulations=50, explore=True)["win_rate"] > bare


def test_a_loaded_policy_searches_a_position(run):
    # Two cells are left, and column 5 wins. With 1,000 visits each, its logit gains about 100.
    policy, late = et.load_policy(run), [*map(int, "5466134534426220660321361545540123130012")]
    found = policy.search(late, simulations=2000)
    assert found.action == 5
    assert found.weights == pytest.approx(np.eye(7)[5], abs=1e-6)
    assert found.values == pytest.approx([1, -1], abs=1e-6)
    both = policy.search_batch([[3] * 6, late], simulations=50)
    np.testing.assert_allclose(both.weights.sum(axis=1), 1, rtol=1e-6)
    assert both.weights[0, 3] == 0
    assert np.flatnonzero(both.weights[1]).tolist() == [0, 5]
    with pytest.raises(et.UsageError, match="This game has 2 players, 9 actions"):
        policy.search(pyspiel.load_game("tic_tac_toe").new_initial_state())


def test_searching_a_users_position_leaves_it_as_it_was():
    game = started(Nim())
    game.stones = 3
    assert trained(Nim, 0).policy().search(game, 20).action == 2
    assert game.stones == 3


@pytest.mark.parametrize("channels", [0, 4])
def test_act_and_onnx_are_the_bare_network(channels, tmp_path):
    policy = trained(channels=channels).policy()
    obs = et.Runner(FOUR, num_envs=4).sample(20).batch()["obs"]
    rows = [{key: column[i] for key, column in obs.items()} for i in range(40)]
    best = [policy.probabilities(each).argmax() for each in rows]
    assert [policy.act(each) for each in rows] == best
    policy.export(tmp_path / "policy.onnx")
    graph = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert graph.run(None, {f"obs.{key}": x[:40] for key, x in obs.items()})[0].tolist() == best


def test_a_run_goes_on_and_one_seed_gives_one_result(run):
    assert weights_of(et.Trainer.load(run)).equal(weights_of(trained(channels=4)))
    trainer = et.Trainer.load(run, simulations=2)
    before = trainer.train(0)["policies"]["policy"]
    after = trainer.train(512)["policies"]["policy"]
    assert after["updates"] == before["updates"] + 16
    assert after["buffer_steps"] > before["buffer_steps"] > 0


def test_it_plays_in_a_league_and_against_a_frozen_player():
    league = et.League(size=1, snapshot_every=64)
    assert trained(Nim, options={"league": league}).train(0)["league"]["snapshots"]
    players = {"player_0": et.AlphaZero(**SMALL), "player_1": "random"}
    assert et.Trainer(Nim, players, num_envs=8).train(256)["policies"]["player_0"]["updates"]


def test_a_stored_run_still_searches_and_goes_on():
    policy = et.load_policy(SAMPLE)
    assert policy.search([3, 3, 2], 8).weights == pytest.approx(STORED_WEIGHTS, abs=1e-3)
    assert et.Trainer.load(SAMPLE).train(256)["policies"]["policy"]["updates"] == 14 + 8


def test_eval_and_play_take_simulations(cli, run, monkeypatch):
    counts, search = set(), Policy.search
    monkeypatch.setattr(Policy, "search", lambda *given: counts.add(given[-1]) or search(*given))
    for more, expected in (([], set()), (["--simulations", 10], {10})):
        report = cli("eval", run, "--opponent", "mcts:10", "--episodes", 2, "--json", *more)
        assert (json.loads(report)["episodes"], counts) == (2, expected)
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{n % 7}\n" for n in range(199))))
    cli("play", run, "--simulations", 12)
    assert counts == {10, 12}
    assert "simulations must be" in cli("play", run, "--simulations", 0, fails=True)


def test_play_shows_the_text_of_a_users_game(cli, monkeypatch):
    game = "examples.three_in_a_row:ThreeInARow"
    assert "--simulations 200" in cli(
        "train", game, "--algo", "alphazero", "--steps", 0, "--out", "a"
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("0\nq\n"))
    assert "\nX " in cli("play", "a", "--env", game, "--simulations", 4)


class Trunk(torch.nn.Linear):
    def __init__(self):
        super().__init__(84, 8)

    def forward(self, batch):
        return super().forward(batch["obs"]["observation"].flatten(1).float())


def test_a_model_takes_the_place_of_the_residual_network():
    before = (trunk := Trunk()).weight.clone()
    et.Trainer(FOUR, et.AlphaZero(train_every=256), num_envs=8, model=trunk).train(512)
    assert not trunk.weight.equal(before)


def test_a_hook_on_the_network_that_learns_also_plays():
    class Hooked(et.AlphaZero):
        def network(self, spec):
            net = super().network(spec)
            net.learning[1].register_forward_hook(lambda *call: call[2] * 0)
            return net

    obs = {"observation": np.eye(11, dtype="f4")[5], "action_mask": np.ones(3, np.int8)}
    assert trained(Nim, 0, Hooked).policy().probabilities(obs) == pytest.approx([1 / 3] * 3)


CHANGES = {
    "lr": 0.1,
    "lr_decay": True,
    "gamma": 0.5,
    "tie_gamma": 0.5,
    "hidden": 4,
    "max_grad_norm": 1e-9,
    "simulations": 2,
    "random_moves": 0,
    "width": 8,
    "blocks": 0,
    "channels": 2,
    "td_lambda": 0.1,
    "value_weight": 0.1,
    "weight_decay": 1,
    "soap": False,
    "tau": 1,
    "batch_size": 8,
    "train_every": 32,
    "updates": 1,
    "buffer_size": 16,
}
REFUSED = {"activation": "tanh", "normalize_obs": True, "normalize_rewards": True, "horizon": 5}


def test_every_setting_is_obeyed_or_refused():
    assert {*CHANGES, *REFUSED, "discount_by"} == set(et.AlphaZero.model_fields)
    plain = weights_of(trained(steps=320))
    for name, value in CHANGES.items():
        assert not weights_of(trained(steps=320, **{name: value})).equal(plain), name
    for name, value in (REFUSED | {"discount_by": "own_step"}).items():
        with pytest.raises(et.UsageError, match=name):
            trained(**{name: value})


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("openspiel:leduc_poker", {}, r"hidden information. Use et.MMD"),
        ("Pendulum-v1", {}, "continuous"),
        (FOUR, {"options": {"views": {"last": et.View("actions", shift=-1)}}}, "no views"),
        (FOUR, {"options": {"drop_obs": "action_mask"}}, "connectors"),
        (FOUR, {"options": {"learner": [et.ClipRewards()]}}, "rewards as the game gives"),
        (FOUR, {"options": {"model": Trunk}}, "width has no effect with model="),
        (Nim, {"options": {"processes": 1}}, "takes no processes="),
        (Nim, {"channels": 4}, "channels needs an observation of"),
    ],
)
def test_what_it_cannot_learn_is_refused_before_training(env, settings, message):
    with pytest.raises(et.UsageError, match=message):
        trained(env, 0, **settings)


def test_search_is_refused_where_it_cannot_work(run):
    with et.Trainer(FOUR) as trainer:
        with pytest.raises(et.UsageError, match="trained with search"):
            trainer.evaluate(1, simulations=4)
        with pytest.raises(et.UsageError, match="trained with search"):
            trainer.policy().search([])
    with pytest.raises(et.UsageError, match="Use everyturn:connect_four"):
        et.Trainer.load(run, env="pettingzoo:classic/connect_four-v3")
    with pytest.raises(et.UsageError, match="bare network"):
        trained("openspiel:tic_tac_toe", 0).evaluate(1, simulations=4, exploitability=True)


@pytest.mark.parametrize(
    ("settings", "options", "compiled"),
    [({}, {}, True), ({"channels": 2}, {}, False), ({}, {"compile": False}, False)],
)
def test_the_update_of_the_dense_network_is_compiled_by_default(settings, options, compiled):
    (learner,) = trained(steps=8, options=options, **settings)._learners.values()
    assert bool(learner.updater.planned_graph) == compiled


@pytest.mark.parametrize(
    ("budget", "moves"), [(1000, 50_000), (1_200_000, 100_000), (10**8, 1_000_000)]
)
def test_a_budget_gives_the_defaults_that_the_manual_lists(budget, moves):
    trainer = et.Trainer(Nim, et.AlphaZero(), budget=budget, num_envs=2)
    (chosen,) = trainer._builder.algorithms.values()
    assert (chosen.lr, chosen.lr_decay, chosen.weight_decay) == (8e-3, "budget", 0.1)
    assert chosen.buffer_size == moves
