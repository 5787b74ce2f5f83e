"""What `start_from` carries over, and which settings a resumed run must keep."""

import json
from typing import Annotated

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from tests.toys import QUICK, Crowd, Toy, counting, network_of, target_of

pytestmark = pytest.mark.filterwarnings("error:start_from")
BOX = spaces.Box(-1, 1, (1,))
SMALL = {"hidden": (8,), "learning_starts": 8, "batch_size": 8}
SEEN = np.float32([[0], [1], [3]])


def costly(actions=None):
    return lambda: Toy(actions=actions, observe=counting, pay=lambda *_: -1000.0)


def saved(folder, env, algorithm, steps=128, **settings):
    trainer = et.Trainer(env, algorithm, seed=1, **settings)
    trainer.train(steps)
    trainer.save(folder)
    return trainer


def same(first, second, part):
    pairs = zip(*(getattr(network_of(x), part).parameters() for x in (first, second)), strict=True)
    return all(mine.shape == theirs.shape and mine.equal(theirs) for mine, theirs in pairs)


@pytest.mark.parametrize(("kind", "settings"), [(et.PPO, QUICK), (et.DQN, SMALL)])
def test_values_are_converted_when_rewards_are_no_longer_normalized(kind, settings, tmp_path):
    first = saved(tmp_path, costly(), kind(**settings, normalize_rewards=True))
    second = et.Trainer(costly(), kind(**settings), start_from=tmp_path)
    expected = first.policy().values(SEEN)
    assert abs(expected).max() > 10  # the network's own outputs are a thousandth of that
    assert second.policy().values(SEEN) == pytest.approx(expected, rel=1e-4, abs=1e-2)
    if kind is et.DQN:
        torch.testing.assert_close(*(f(second).state_dict() for f in (network_of, target_of)))


@pytest.mark.parametrize(
    "others", [{"learner": [et.ClipRewards(5000)]}, {"learner": [et.NormalizeRewards()]}]
)
def test_the_scale_of_rewards_carries_over_whatever_the_other_connectors(others, tmp_path):
    algorithm = et.DQN(**SMALL, normalize_rewards=True)
    first = saved(tmp_path, costly(), algorithm)
    second = et.Trainer(costly(), algorithm, start_from=tmp_path, **others)
    assert second.policy().values(SEEN) == pytest.approx(first.policy().values(SEEN))


@pytest.mark.parametrize(
    ("kind", "settings", "before", "critic"),
    [
        (et.PPO, QUICK, False, "critic"),
        (et.SAC, SMALL, False, "critics"),
        (et.SAC, SMALL, True, "critics"),
    ],
)
def test_a_critic_that_cannot_be_converted_starts_afresh(kind, settings, before, critic, tmp_path):
    first = saved(tmp_path, costly(BOX), kind(**settings, normalize_rewards=before), 16)
    algorithm = kind(**settings, normalize_rewards=not before)
    with pytest.warns(UserWarning, match="starts afresh.*rewards of another scale") as said:
        second = et.Trainer(costly(BOX), algorithm, start_from=tmp_path)
    assert f"'{critic}' of policy" in str(said[0].message)
    assert same(second, first, "actor")
    assert same(second, et.Trainer(costly(BOX), algorithm), critic)


def test_an_actor_of_values_is_refused_where_their_new_scale_is_unknown(tmp_path):
    saved(tmp_path, costly(), et.DQN(**SMALL), 16)
    with pytest.raises(et.UsageError, match=r"acts on its values.*give normalize_rewards"):
        et.Trainer(costly(), et.DQN(**SMALL, normalize_rewards=True), start_from=tmp_path)


class Imitation(et.Algorithm):
    hidden: tk.Hidden = (8,)

    def loss(self, net, batch, update):
        return -batch.mean(net.distribution(batch).log_prob(batch))


def test_a_run_without_values_fits_any_scale_and_a_given_log_std_is_obeyed(tmp_path):
    first = saved(tmp_path, costly(BOX), Imitation(activation="tanh"), 8)
    second = et.Trainer(costly(BOX), et.PPO(**QUICK, normalize_rewards=True), start_from=tmp_path)
    assert network_of(second).log_std.item() == network_of(first).log_std.item() != -0.5
    third = et.Trainer(costly(BOX), et.PPO(**QUICK, log_std=-2), start_from=tmp_path)
    assert network_of(third).log_std.item() == -2
    assert same(first, second, "actor")
    assert same(first, third, "actor")


@pytest.mark.parametrize(
    "change", [{"normalize_rewards": False}, {"normalize_rewards": False, "learner": [abs]}]
)
def test_a_resumed_run_keeps_the_units_of_its_values(change, tmp_path):
    et.Trainer(costly(), et.PPO(**QUICK, normalize_rewards=True)).save(tmp_path)
    with pytest.raises(et.UsageError, match="normalize_rewards and NormalizeRewards must stay"):
        et.Trainer.load(tmp_path, env=costly(), **change)


@pytest.mark.parametrize(
    ("before", "after"),
    [(("ab", False), ("ab", True)), (("ab", True), ("ab", False)), (("abc", True), ("ab", True))],
)
def test_the_actor_carries_over_to_another_critic(before, after, tmp_path):
    def run(agents, central):
        return lambda: Crowd(agents), et.PPO(**QUICK, central_critic=central, normalize_obs=True)

    first = saved(tmp_path, *run(*before), 16)
    with pytest.warns(UserWarning, match="'critic' of policy 'policy' starts afresh.*the shape"):
        second = et.Trainer(*run(*after), start_from=tmp_path)
    assert np.array_equal(*(x.policy().probabilities([0.5]) for x in (first, second)))
    fresh = network_of(et.Trainer(*run(*after))).critic.state_dict()
    torch.testing.assert_close(network_of(second).critic.state_dict(), fresh)
    second.train(16)


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [
        (et.SAC(hidden=(8,)), r"\[8, 2\] here, and \[8, 1\].*has PPO\(.*this one has SAC\("),
        (et.PPO(**QUICK, lstm=2), r"has PPO\(lstm=0\), and this one has PPO\(lstm=2\)"),
        (et.PPO(**QUICK, activation="relu"), "has activation=tanh, but policy 'policy' has relu"),
    ],
)
def test_an_actor_that_does_not_fit_is_refused_with_the_cause(algorithm, cause, tmp_path):
    et.Trainer(costly(BOX), et.PPO(**QUICK)).save(tmp_path)
    with pytest.raises(et.UsageError, match=cause):
        et.Trainer(costly(BOX), algorithm, start_from=tmp_path)


class Sarsa(et.DQN):
    pass


class Noting(et.PPO):
    def actor(self, net):
        usual = super().actor(net)
        return lambda decision: usual(decision) | {"note": np.zeros(len(decision))}


class Costs(et.Algorithm):
    """Takes the action with the lowest output."""

    def network(self, spec):
        return tk.Network(spec, spec.require_discrete())

    def actor(self, net):
        return lambda decision: decision.epsilon_greedy(-decision.outputs, 0.1)

    def loss(self, net, batch, update):
        return net(batch).square().mean()


ALIKE = {"hidden": (8,), "activation": "relu"}
SAME_SHAPES = [
    (et.PPO(**ALIKE), "logits"),
    (Noting(**ALIKE), "logits"),
    (et.DQN(**ALIKE, dueling=False), "values"),
    (Sarsa(**ALIKE, dueling=False), "values"),
    (Costs(**ALIKE), "costs"),
]


@pytest.mark.parametrize(("stored", "meaning"), SAME_SHAPES)
def test_an_actor_of_the_same_shapes_must_have_the_same_meaning(stored, meaning, tmp_path):
    (first := et.Trainer(Toy, stored, seed=1)).save(tmp_path)
    for algorithm, other in SAME_SHAPES:
        if other == meaning:
            assert same(first, et.Trainer(Toy, algorithm, start_from=tmp_path), "actor")
            continue
        cause = f"another meaning: {type(stored).__name__} reads.*and {type(algorithm).__name__} "
        with pytest.raises(et.UsageError, match=cause):
            et.Trainer(Toy, algorithm, start_from=tmp_path)


def test_an_older_run_of_an_unknown_class_is_not_taken_in_silence(tmp_path):
    et.Trainer(Toy, Costs(**ALIKE)).save(tmp_path)
    index = json.loads((path := tmp_path / "checkpoint.json").read_text())
    del index["sections"]["policies"]["data"]["policies"]["policy"]["outputs"]
    path.write_text(json.dumps(index))
    et.Trainer(Toy, Costs(**ALIKE), start_from=tmp_path)
    with pytest.warns(UserWarning, match="weights of Costs.*too old to say"):
        et.Trainer(Toy, et.PPO(**ALIKE), start_from=tmp_path)


class Layered(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(count)))

    def forward(self, batch):
        return self.layers(batch["obs"])


def test_a_new_or_missing_part_of_the_actor_is_named(tmp_path):
    et.Trainer(Toy, et.PPO(**QUICK), model=Layered(1)).save(tmp_path)
    with pytest.warns(UserWarning, match=r"'encoder\.model\.layers\.1' of.*starts afresh"):
        et.Trainer(Toy, et.PPO(**QUICK), model=Layered(2), start_from=tmp_path).save(tmp_path / "2")
    with pytest.warns(UserWarning, match=r"'encoder\.model\.layers\.1' of.*is missing"):
        et.Trainer(Toy, et.PPO(**QUICK), model=Layered(1), start_from=tmp_path / "2")


def test_a_central_critic_does_not_resume_with_fewer_agents(tmp_path):
    et.Trainer(lambda: Crowd("abc"), et.PPO(**QUICK, central_critic=True)).save(tmp_path)
    with pytest.raises(et.UsageError, match=r"global state of \d+ numbers.*number of agents"):
        et.Trainer.load(tmp_path, env=Crowd)


class Unmarked(et.PPO):
    gain: float = 1.0
    value_gain: float = 1.0
    first_bias: float = 0.0
    extra: int = 1
    mixer: float = 0.5  # a weight in its loss, as are the next two
    views: float = 0.5
    dueling: float = 0.5

    def network(self, spec):
        net = super().network(spec)
        net.actor.register_forward_hook(lambda _, __, x: x * self.gain)
        net.critic.register_forward_hook(lambda _, __, x: x * self.value_gain)
        net.actor.bias0.detach().fill_(self.first_bias)
        net.extra = torch.nn.Linear(1, self.extra)
        return net


def test_a_setting_that_is_seen_to_change_the_network_is_refused_at_a_resume(tmp_path):
    saved(tmp_path, lambda: Toy(pay=lambda obs, action: float(obs[0])), Unmarked(**QUICK), 16)
    for name in ("gain", "value_gain", "first_bias", "extra"):
        with pytest.raises(et.UsageError, match=f"trained with {name}=.*do not fit {name}=2"):
            et.Trainer.load(tmp_path, env=Toy, algorithm=Unmarked, **{name: 2})


def test_the_names_of_other_algorithms_settings_mean_nothing(tmp_path):
    et.Trainer(Toy, Unmarked(**QUICK)).save(tmp_path)
    algorithm = Unmarked(**QUICK, mixer=2, views=2, dueling=2, lr=0.1)
    assert et.Trainer.load(tmp_path, env=Toy, algorithm=algorithm).train(16)["env_steps"] == 16


def test_a_fixed_setting_stays_fixed_in_a_subclass(tmp_path):
    class Marked(Unmarked):
        mixer: Annotated[float, tk.Fixed] | None = 0.5
        gain: Annotated[float, tk.Fixed] = 1.0

    class Again(Marked):
        mixer: float = 0.25

    et.Trainer(Toy, Again(**QUICK)).save(tmp_path)
    with pytest.raises(et.UsageError, match=r"mixer=0\.25, and do not fit mixer=2"):
        et.Trainer.load(tmp_path, env=Toy, algorithm=Again, mixer=2)
    et.Trainer(Toy, Again(**QUICK, mixer=2), start_from=tmp_path)  # the actor does not read it
    with pytest.raises(et.UsageError, match=r"start_from.*gain=1\.0, but.*has 2"):
        et.Trainer(Toy, Again(**QUICK, gain=2), start_from=tmp_path)


def test_a_loaded_policy_refuses_another_fixed_setting(tmp_path):
    et.Trainer(Toy, et.PPO()).save(tmp_path)
    with pytest.raises(et.UsageError, match="activation=tanh, and do not fit activation=relu"):
        et.load_policy(tmp_path, algorithm=et.PPO(activation="relu"))


def negated(batch):
    return batch | {"actions": -batch["actions"]}


def test_start_from_needs_the_connectors_that_the_actions_went_through(tmp_path):
    env = costly(BOX)
    first = saved(tmp_path, env, et.PPO(**QUICK), 16, module_to_env=negated)
    with pytest.raises(et.UsageError, match=r"has module_to_env=.*negated"):
        et.Trainer(env, et.PPO(**QUICK), start_from=tmp_path)
    second = et.Trainer(env, et.PPO(**QUICK), start_from=tmp_path, module_to_env=negated)
    assert second.policy().act(SEEN[1]) == first.policy().act(SEEN[1])


@pytest.mark.parametrize(("kind", "idle"), [(et.DQN, "burn_in"), (et.PPO, "sequence_length")])
def test_a_resumed_run_refuses_a_setting_that_its_network_would_ignore(kind, idle, tmp_path):
    et.Trainer(Toy, kind(lstm=0, **{idle: 3})).save(tmp_path)
    et.Trainer.load(tmp_path, env=Toy, lr=0.1)
    with pytest.raises(et.UsageError, match=f"{idle} has no effect"):
        et.Trainer.load(tmp_path, env=Toy, **{idle: 2})


def test_a_resumed_run_does_not_freeze_a_trained_policy(tmp_path):
    et.Trainer(Crowd, {"a": et.PPO(), "b": et.PPO()}).save(tmp_path)
    with pytest.raises(et.UsageError, match="cannot freeze its trained policy 'b'"):
        et.Trainer.load(tmp_path, env=Crowd, algorithm={"b": "random"})
