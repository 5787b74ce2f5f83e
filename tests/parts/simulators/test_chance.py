import itertools
from collections import Counter

import pytest

import everyturn as et
from everyturn import toolkit as tk


def drawing(draw):
    class Drawing(et.Game):
        num_actions, drawn = 2, None

        def reset(self, rng):
            self.drawn = draw(rng)

        def legal_actions(self):
            return [0]

        def play(self, action, rng):
            return [draw(rng), 0]

        def observation(self):
            return [0]

    return Drawing()


def odds_of(draw):
    odds = Counter()
    for probability, game, _ in tk.chance_outcomes(drawing(draw)):
        odds[game.drawn] += probability
    return dict(odds)


def shuffled(rng):
    rng.shuffle(deck := [0, 1, 2])
    return tuple(deck[:2])


@pytest.mark.parametrize(
    "deal",
    [
        shuffled,
        lambda rng: tuple(rng.permutation(3)[:2]),
        lambda rng: tuple(rng.choice(3, 2, replace=False)),
    ],
)
def test_kuhn_poker_has_six_equal_deals(deal):
    assert len(tk.chance_outcomes(drawing(deal))) == 6
    assert odds_of(deal) == pytest.approx(dict.fromkeys(itertools.permutations(range(3), 2), 1 / 6))


def test_a_later_draw_may_depend_on_an_earlier_one():
    def draw(rng):
        sides = rng.choice([1, 5, 2], p=[0.25, 0, 0.75])
        return rng.integers(sides) + 10 * rng.binomial(1, 0.5 * (sides == 2))

    # One side: 0. Two sides: four outcomes of 0.75 / 4 each.
    assert odds_of(draw) == pytest.approx({0: 0.25 + 0.1875, 1: 0.1875, 10: 0.1875, 11: 0.1875})


def test_a_move_has_rewards_and_leaves_the_game_alone():
    game = drawing(lambda rng: rng.integers(3, 5))
    assert [(p, paid) for p, _, paid in tk.chance_outcomes(game, 0)] == [
        (0.5, [3, 0]),
        (0.5, [4, 0]),
    ]
    tk.chance_outcomes(game)
    assert game.drawn is None
    assert game.information_state() is None
    with pytest.raises(et.UsageError, match="1 is not one of the legal"):
        tk.chance_outcomes(game, 1)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rng: rng.random() < 0.5, r"continuous draw.*rng.binomial\(1, p\)"),
        (lambda rng: rng.normal(), "continuous draw"),
        (lambda rng: rng.dirichlet([1, 1]), "calls rng.dirichlet"),
        (lambda rng: rng.permutation(52), "more than 100,000 outcomes"),
        (lambda rng: next(x for x in iter(lambda: rng.integers(2), None) if x), "1,000 draws"),
    ],
)
def test_what_cannot_be_listed_is_refused(draw, message):
    with pytest.raises(et.UsageError, match=message):
        tk.chance_outcomes(drawing(draw))
