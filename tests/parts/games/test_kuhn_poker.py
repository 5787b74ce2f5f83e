"""Our Kuhn poker is OpenSpiel's, in every position of its tree."""

import pyspiel
import pytest

import everyturn as et
from everyturn import toolkit as tk
from everyturn.parts.games.kuhn_poker import KuhnPoker


@pytest.mark.parametrize(("players", "deals", "states"), [(2, 6, 12), (3, 24, 48)])
def test_the_whole_tree_is_that_of_openspiel(players, deals, states):
    waiting, names = [], {}
    for probability, game, _ in tk.chance_outcomes(KuhnPoker(players)):
        state = pyspiel.load_game("kuhn_poker", {"players": players}).new_initial_state()
        for card in game.cards.tolist():
            state.apply_action(card)
        assert probability == pytest.approx(1 / deals)
        waiting.append((game, state))
    assert len({str(state) for _, state in waiting}) == deals
    while waiting:
        game, state = waiting.pop()
        assert list(game.legal_actions()) == state.legal_actions()
        if not state.is_terminal():
            assert game.mover == state.current_player()
            assert game.observation().tolist() == state.information_state_tensor()
            theirs = state.information_state_string()
            assert names.setdefault(game.information_state(), theirs) == theirs
        for action in state.legal_actions():
            (outcome,), child = tk.chance_outcomes(game, action), state.child(action)
            assert outcome.rewards == child.returns()
            waiting.append((outcome.game, child))
    assert len(names) == len(set(names.values())) == states


def test_one_player_is_refused():
    with pytest.raises(et.UsageError, match="2 to 10 players, not 1"):
        KuhnPoker(1)
