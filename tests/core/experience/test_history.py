"""Views and recurrent state are the same while acting, in training, in replay and once loaded."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from tests.schedules import Schedules, check_views, key_of, keys_of, plain, row_of, view_arguments
from tests.toys import QUICK, Toy, counting, keeper, loaded


@pytest.mark.parametrize("seed", range(6))
def test_a_view_is_the_same_everywhere_wherever_the_cuts_fall(seed, tmp_path):
    envs, views = Schedules(seed, nested=True), view_arguments(nested=True)
    (seen, see), (learned, learn) = keeper(), keeper()
    algorithm = et.PPO(**QUICK | {"rollout_steps": 1 + seed})
    trainer = et.Trainer(
        envs, algorithm, num_envs=2, views=views, env_to_module=[see], learner=[learn]
    )
    trainer.train(80)
    ledger, by_key = envs.ledger(), {}
    for batch in learned:
        for row, key in enumerate(keys_of(batch)):
            check_views(batch, row, ledger[key])
            by_key[key] = plain({name: batch[name][row] for name in views})
    assert by_key.keys() == ledger.keys()
    first_seen = {}  # while acting, which comes before learning
    for batch in seen:
        for row, key in enumerate(keys_of(batch)):
            first_seen.setdefault(key, plain({name: batch[name][row] for name in views}))
    assert {key: first_seen[key] for key in by_key} == by_key

    policy = loaded(trainer, tmp_path, env_to_module=[see])
    last = max(ledger.values(), key=lambda step: step.t)
    action, reward = -1, 0.0
    for step in [*last.history, last]:
        policy.probabilities(step.obs, step.agent, reward)  # leaves no trace
        policy.act(step.obs, "someone else", 5.0)
        chosen = policy.act(step.obs, step.agent, reward)
        assert plain({name: row_of(seen[-1][name], 0) for name in views}) == by_key[
            key_of(step.obs)
        ] | {"last_action": action}
        action, reward = chosen, step.reward()


def test_a_stack_of_a_dict_keeps_shapes_and_dtypes_and_the_mask_is_the_current_one():
    space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8), np.uint8),
        position=spaces.Box(0, 1, (3,)),
        action_mask=spaces.MultiBinary(4),
    )

    def observe(t):
        return space.sample() | {"action_mask": np.eye(4, dtype=np.int8)[t % 4]}

    kept, keep = keeper()
    settings = {"num_envs": 1, "views": {"stack": et.View(shift=[-2, -1, 0])}, "learner": [keep]}
    et.Trainer(lambda: Toy(space, spaces.Discrete(4), observe=observe), et.PPO(), **settings).train(
        10
    )
    stack = kept[0]["stack"]
    assert (stack["image"].shape, stack["image"].dtype, stack["position"].shape) == (
        (10, 3, 8, 8),
        np.uint8,
        (10, 3, 3),
    )
    assert (kept[0]["action_mask"].shape, kept[0]["actions"].tolist()) == (
        (10, 4),
        [0, 1, 2, 3, 0] * 2,
    )


def test_a_stack_ends_with_the_last_frames_and_restarts_with_blanks():
    def env():
        frames = iter([1, 2, 3, 4, 101, 102])
        return Toy(length=3, observe=lambda _: counting(next(frames)))

    views = {"stack": et.View(shift=[-2, -1, 0])}
    rollout, buffer = et.Runner(env, views=views).sample(4), et.ReplayBuffer(views=views)
    buffer.add(rollout)
    for batch in (rollout.batch(), et.to_batch(rollout.episodes(), views), buffer.sample(99)):
        rows = {obs: row for row, obs in enumerate(batch["obs"][:, 0])}
        assert batch["new_stack"][rows[3], :, 0].tolist() == [2, 3, 4]
        assert batch["stack"][rows[101], :, 0].tolist() == [0, 0, 101]


def test_only_an_episodes_start_resets_the_recurrent_state():
    calls = []

    class Counter(torch.nn.Module):
        state_size = 1

        def forward(self, batch):
            calls.append(
                (self.training, batch["obs"][:, 0].tolist(), batch["state_in"][:, 0].tolist())
            )
            return batch["obs"], batch["state_in"] + 1

    lengths = iter([6, 3])
    algorithm = et.PPO(rollout_steps=4, sequence_length=1, epochs=1)
    trainer = et.Trainer(
        lambda: Toy(length=next(lengths), observe=counting), algorithm, num_envs=2, model=Counter
    )
    calls.clear()
    trainer.train(16)
    acting = [state for training, _, state in calls if not training and len(state) == 2]
    assert [each[0] for each in acting[:4] + acting[-5:-1]] == [0, 1, 2, 3, 4, 5, 0, 1]
    assert [each[1] for each in acting[:4] + acting[-5:-1]] == [0, 1, 2, 0, 1, 2, 0, 1]
    assert all(obs == state for _, obs, state in calls)  # the observation counts steps too
    assert sorted(each for training, _, state in calls if training for each in state) == sorted(
        [0, 1, 2, 3, 4, 5, 0, 1, 0, 1, 2, 0, 1, 2, 0, 1]
    )


class Cue(Toy):
    """A cue shows at the first step. At the last, the third or fourth, two actions are legal."""

    def __init__(self):
        super().__init__(
            spaces.Discrete(3), spaces.Discrete(4), observe=lambda t: 2 if t else self.cue
        )
        self.info = lambda t: {
            "action_mask": np.int8([1, 1, 0, 0] if t == self.length - 1 else [0, 0, 1, 1])
        }

    def reset(self, *, seed=None, options=None):
        self.cue = 0
        super().reset(seed=seed)
        self.cue, self.length = int(self.np_random.integers(2)), int(self.np_random.integers(3, 5))
        return self._see()

    def step(self, action):
        assert self.info(self.t)["action_mask"][action]
        self.pay = lambda _, action: float(action == self.cue)
        return super().step(action)


def test_masks_and_memory_work_together():
    lr = [[0, 5e-3], [5000, 0]]  # once it is solved, a high rate only follows noise
    trainer = et.Trainer(Cue, et.PPO(lstm=16, sequence_length=8, lr=lr, rollout_steps=32, epochs=4))
    trainer.train(5000)
    assert trainer.evaluate(100)["return"] > 0.9
