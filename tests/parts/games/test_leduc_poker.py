"""Our Leduc poker is OpenSpiel's, in every position of its tree."""

import numpy as np
import pyspiel
import pytest

import everyturn as et
from everyturn import toolkit as tk
from everyturn.parts.games.leduc_poker import LeducPoker


def test_the_whole_tree_is_that_of_openspiel():
    waiting, names, ends = [], {}, 0

    def deal(outcomes, state, cards):
        for probability, game, _ in outcomes:
            child, odds = state.clone(), 1.0
            for card in cards(game) if child.is_chance_node() else ():
                odds *= dict(child.chance_outcomes())[card]
                child.apply_action(card)
            assert probability == pytest.approx(odds)
            waiting.append((game, child))

    first = pyspiel.load_game("leduc_poker").new_initial_state()
    deal(tk.chance_outcomes(LeducPoker()), first, lambda game: game.hands.tolist())
    assert len(waiting) == 30
    while waiting:
        game, state = waiting.pop()
        assert list(game.legal_actions()) == state.legal_actions()
        if state.is_terminal():
            ends += 1
            continue
        assert game.mover == state.current_player()
        assert game.observation().tolist() == state.information_state_tensor()
        theirs = state.information_state_string()
        assert names.setdefault(game.information_state(), theirs) == theirs
        for action in game.legal_actions():
            outcomes, child = tk.chance_outcomes(game, action), state.child(action)
            assert all(each.rewards == child.returns() for each in outcomes)
            deal(outcomes, child, lambda game: [game.shown])
    assert (len(names), len(set(names.values())), ends) == (936, 936, 5520)


def test_it_has_openspiels_spaces_and_plays_the_same_uncompiled(monkeypatch):
    def sampled(env):
        with et.Runner(env, num_envs=4) as runner:
            return runner._collector.spaces("player_0").key, runner.sample(40).batch()

    ours = sampled("everyturn:leduc_poker")
    assert ours[0] == sampled("openspiel:leduc_poker")[0]
    monkeypatch.setenv("EVERYTURN_UNCOMPILED", "1")
    np.testing.assert_equal(sampled("everyturn:leduc_poker"), ours)
