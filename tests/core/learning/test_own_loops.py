"""An algorithm's own `learn`, the `step` that it gets, and an actor with a state."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk
from examples import happo
from tests.toys import Crowd, Toy, counting, network_of


class TwoNumbers(et.Algorithm):
    """Plain gradient steps of size 1 on two parameters, in the loop that a test gives."""

    loop: object
    lr: tk.Schedule = 1.0

    def data(self):
        return tk.Rollouts(steps=4, minibatch_size=1, num_envs=1)

    def network(self, spec):
        net = tk.StochasticNetwork(spec).requires_grad_(False)
        net.a, net.b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        return net

    def optimizer(self, net):
        return {name: torch.optim.SGD([getattr(net, name)], self.lr) for name in "ab"}

    def learn(self, net, batches, step):
        self.loop(self, batches, step)

    def loss(self, net, batch, update, times=1):
        return tk.Loss(-times * (net.a + net.b), {"a": net.a.detach().clone()})


def after(loop, **settings):
    trainer = et.Trainer(Toy, TwoNumbers(loop=loop), **settings)
    metrics = trainer.train(4)["policies"]["policy"]
    return network_of(trainer).a.item(), network_of(trainer).b.item(), metrics


def test_step_takes_a_batch_or_a_run_of_them_and_may_name_an_optimizer():
    def loop(self, batches, step):
        step(self.loss, batches)
        step(functools.partial(self.loss, times=10), next(iter(batches)), optimizer="b")
        step(lambda net, batch, update: -batch.mean(batch["x"]) * net.a, {"x": torch.ones(3) * 100})

    *numbers, metrics = after(loop)
    assert (numbers, metrics["updates"]) == (pytest.approx([104, 14]), 6)
    assert metrics["loss"] == pytest.approx(-400) and metrics["a"] == (0 + 1 + 2 + 3 + 4) / 5


def test_a_limit_ends_a_run_of_batches_after_the_first_that_is_over_it():
    found = []

    def loop(self, batches, step):
        found.extend([step(self.loss, batches, limits={"a": 1.5}), step.metric("a")])
        found.append(step(self.loss, batches, limits={"a": 99}))

    assert (after(loop)[0], found) == (7, [False, 2, True])


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda x, batches, step: step(x.loss, batches, optimizer="c"), "learn named 'c'"),
        (lambda x, batches, step: step(x.loss, [1]), "learn gave step 1, which is no batch"),
        (lambda x, batches, step: step(None, batches), "Give the function: self.loss"),
        (lambda x, batches, step: step.metric("a"), "before the first step"),
        (lambda x, batches, step: step(x.loss, batches, limits={"aa": 1}), "mean 'a'"),
    ],
)
def test_a_mistake_in_a_loop_is_named(loop, message):
    with pytest.raises(et.UsageError, match=message):
        after(loop)


def test_a_batch_without_rows_changes_nothing():
    def loop(self, batches, step):
        step(self.loss, none := next(iter(batches)).rows([]))
        step(self.loss, batches.sampler.minibatches(none, 4))

    assert after(loop)[:2] == (0, 0)


def test_a_metric_follows_its_latest_values_whichever_loss_gave_them():
    def loop(self, batches, step):
        step(lambda net, batch, update: tk.Loss(net.b, {"a": net.b + 100, "b": net.b + 0}), batches)
        for _ in range(4):
            step(lambda net, batch, update: tk.Loss(net.b, {"a": net.a + 0}), batches)

    assert after(loop)[2]["a"] == 0


def test_priorities_are_never_lost_in_silence():
    class Copying(et.DQN):
        def learn(self, net, batches, step):
            step(self.loss, [dict(batch) for batch in batches])

    with pytest.raises(et.UsageError, match="for a whole batch of the sampler"):
        et.Trainer(Toy, Copying(prioritized=True, learning_starts=0)).train(8)


def test_a_closure_is_never_compiled():
    def loop(self, batches, step):
        step(lambda net, batch, update: net.a, batches)

    with pytest.raises(et.UsageError, match="to be a method of the algorithm"):
        after(loop, compile=True)


def test_happos_factor_is_the_product_of_the_ratios_of_the_policies_before():
    factors = []

    class Watched(happo.HAPPO):
        def loss(self, net, batch, update, member):
            chances = [
                each.distribution(batch.policies[0]).log_probs[0, 0].exp() for each in net.policies
            ]
            actions = batch.by_member(
                [steps["discrete"][:, 0] for steps in batch.policies.values()]
            )
            factors.append((member, batch["factor"], torch.stack(chances).detach(), actions))
            return super().loss(net, batch, update, member)

    algorithm = Watched(hidden=(), lr=0.3, epochs=1, rollout_steps=8)
    et.Trainer(happo.TwoHalves, algorithm, assign=str).train(64)
    assert sorted(member for member, *_ in factors) == [0, 1, 2, 3]
    before = factors[0][2]
    for _, factor, chances, actions in factors:  # a policy that is yet to learn has a ratio of 1
        torch.testing.assert_close(factor, (chances / before).T.gather(0, actions).prod(1))
    assert factors[-1][1].std() > 0.01


class Summing(et.Algorithm):
    """Its state is the sum of what an agent has seen, and the number of its steps."""

    columns: tuple[str, ...] = ()
    seen: object = None

    def data(self):
        return tk.Rollouts(steps=3, num_envs=2, columns=("obs", "sum", *self.columns))

    def initial_state(self, net):
        return {"sum": np.float32([10]), "more": (np.int64(0),)}

    def actor(self, net):
        def act(decision):
            total = decision.state["sum"] + decision.batch["inputs"]["flat"].numpy()
            steps = decision.state["more"][0] + 1
            state = {"sum": total, "more": (steps,)}
            return {"discrete": steps % 3, "sum": total[:, 0], "state": state}

        return act

    def loss(self, net, batch, update):
        self.seen(batch)
        return batch.mean(net(batch)[:, 0])


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize("columns", [(), ("state",)])
def test_an_actors_state_crosses_cuts_and_is_stored_only_on_request(columns):
    batches, extras = [], set()
    algorithm = Summing(columns=columns, seen=lambda batch: batches.append(batch))

    def watch(batch):
        extras.update(name for name in batch if "state" in name)
        return batch

    et.Trainer(lambda: Toy(observe=counting), algorithm, learner=watch).train(60)
    for batch in batches:
        t = batch["obs"][:, 0]
        assert batch["sum"].equal(10 + t * (t + 1) / 2)
        if columns:
            assert batch["state"]["sum"][:, 0].equal(batch["sum"] - t)
            assert batch["state"]["more"][0].equal(t.long())
    assert len(batches) == 10 and bool(extras) == bool(columns)


def test_each_agent_has_its_own_state_in_bounded_room():
    trainer = et.Trainer(lambda: Crowd("abc", actions=Toy().action_space), Summing(seen=id))
    trainer.train(600)
    (writer,) = trainer._source.collector.writers.values()
    assert len(writer.log.actor_states[0]) <= 4 * (1 + 2 * 3)
    assert trainer.evaluate(3)["return"] == 1 + 2 + 0 + 1


def test_a_served_policy_keeps_each_state_and_a_refused_call_changes_none(tmp_path):
    et.Trainer(Toy, Summing()).save(tmp_path)
    policy, obs = et.load_policy(tmp_path, algorithm=Summing), counting(1)
    assert [policy.act(obs, agent) for agent in "aab"] == [1, 2, 1]
    with pytest.raises(et.UsageError):
        policy.act_batch([obs, [np.nan]], ["a", "b"])
    assert policy.probabilities(obs, "b").tolist() == [0, 0, 1]
    assert policy.act_batch([obs] * 3, ["a", "b", "c"]).tolist() == [0, 2, 1]
    policy.reset("b")
    assert policy.act_batch([obs] * 2, ["a", "b"]).tolist() == [1, 1]
    with pytest.raises(et.UsageError, match="a state of its own, which a graph"):
        policy.export(tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    ("state", "message"),
    [({}, "gave no 'state'"), ({"state": np.zeros((8, 3))}, r"shape \[8, 3\], not \[8, 2\]")],
)
def test_a_state_of_another_form_is_refused(state, message):
    class Wrong(et.PPO):
        def initial_state(self, net):
            return np.zeros(2)

        def actor(self, net):
            return lambda decision: decision.uniform() | state

    with pytest.raises(et.UsageError, match=message):
        et.Trainer(Toy, Wrong()).train(8)


def test_default_ppo_loads_no_part_but_itself_and_its_adapter(python):
    code = """import sys, everyturn as et
et.Trainer("CartPole-v1").train(8)
print(*sorted(x[16:] for x in sys.modules if x.startswith("everyturn.parts.")))"""
    assert python(code).split() == ["adapters", "adapters.gym", "algorithms", "algorithms.ppo"]


def test_training_goes_on_eagerly_where_torch_lacks_the_names_that_compiling_reads(python):
    code = """import sys, warnings, everyturn as et
from everyturn.core.learning import updater
from everyturn.core.training import learners
sys.modules["everyturn.parts.compiling.tracing"], updater._run_backward = None, None
learners._EAGER_UPDATES = 0
with warnings.catch_warnings(record=True) as caught:
    print(et.Trainer("CartPole-v1").train(8)["policies"]["policy"]["updates"], caught[0].message)"""
    assert python(code).startswith("10 This everyturn cannot compile with torch")
