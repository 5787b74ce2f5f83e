"""Connectors get only batches that can occur, and what they do to them is never lost."""

import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from examples.merge_repeats import merge_repeats
from tests.toys import QUICK, TAXI, Crowd, Toy, counting, loaded, weights_of

SAMPLES = Path(__file__).parents[2] / "samples"
LINE = spaces.Box(-9, 9, (1,))
ARM = spaces.Dict(arm=spaces.Dict(camera=LINE, joint=LINE), goal=LINE)
FRAMES = {"frames": et.View(shift=[-1, 0])}


def blind(batch):
    return batch | {"obs": np.zeros_like(batch["obs"])}


def blind_in_place(batch):
    batch["obs"][:] = 0
    return batch


def blind_frames(batch):
    return batch | {"frames": batch["frames"] * 0}


def blind_camera(batch):
    obs = batch["obs"]
    return batch | {"obs": obs | {"arm": obs["arm"] | {"camera": obs["arm"]["camera"] * 0}}}


def stack_of(*path):
    return {"frames": et.View(path=path, shift=[-1, 0])}


@pytest.mark.parametrize(
    ("obs", "settings"),
    [
        (LINE, {"views": FRAMES, "env_to_module": [blind]}),
        (LINE, {"views": FRAMES, "env_to_module": [et.NormalizeObservations(), blind_in_place]}),
        (LINE, {"views": FRAMES, "learner": [blind]}),
        (spaces.Discrete(4), {"views": {"frames": et.View()}, "env_to_module": [blind]}),
        (ARM, {"views": FRAMES, "env_to_module": [blind_camera], "drop_obs": "goal"}),
        (ARM, {"views": stack_of("arm"), "env_to_module": [blind_camera]}),
        (ARM, {"views": stack_of("arm"), "drop_obs": "arm.camera"}),
        (ARM, {"views": stack_of("arm", "camera"), "drop_obs": "arm"}),
    ],
)
def test_a_change_that_a_view_would_undo_is_refused(obs, settings):
    with pytest.raises(et.UsageError, match="view 'frames'"):
        et.Trainer(lambda: Toy(obs), et.PPO(**QUICK), **settings).train(8)


@pytest.mark.parametrize(
    ("views", "connector"),
    [
        ({"frames": et.View(shift=-1)}, blind),
        (FRAMES, lambda batch: batch | {"obs": batch["obs"].clip(-5, 5)}),
    ],
)
def test_a_change_that_a_view_may_undo_gets_a_warning(views, connector):
    with pytest.warns(UserWarning, match="view 'frames'"):
        et.Trainer(Toy, et.PPO(), views=views, env_to_module=[connector])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "connectors", [[blind, blind_frames], [blind_frames, blind], [lambda b: blind(blind_frames(b))]]
)
def test_a_change_to_the_view_too_blinds_the_policy(connectors, tmp_path):
    trainer = et.Trainer(Toy, et.PPO(), views=FRAMES, env_to_module=connectors)
    policy = loaded(trainer, tmp_path, env_to_module=connectors)
    assert policy.probabilities([3.0]).tolist() == policy.probabilities([-7.0]).tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("obs", "settings"),
    [
        (ARM, {"views": stack_of("goal"), "env_to_module": [blind_camera]}),
        (ARM, {"views": FRAMES, "drop_obs": "arm.camera"}),
        (ARM, {"views": FRAMES, "env_to_module": [et.FlattenObservations()]}),
        (spaces.Tuple([spaces.Text(3), LINE]), {"views": stack_of(1), "drop_obs": "0"}),
    ],
)
def test_a_change_that_no_view_undoes_passes(obs, settings):
    trainer = et.Trainer(lambda: Toy(obs), et.PPO(**QUICK), **settings)
    assert trainer.train(8)["policies"]["policy"]["updates"] == 1


def test_a_stored_run_with_a_refused_pair_and_a_raw_global_state_answers_and_resumes():
    """The first release wrote it. Its critic read the state without normalisation."""
    folder, code = SAMPLES / "checkpoint-v1-central", {"env_to_module": [blind]}
    odds = et.load_policy(folder, **code).probabilities([3.0])
    assert odds.tolist() == pytest.approx([0.3312175, 0.6687825], abs=1e-6)
    assert et.Trainer.load(folder, env=Crowd, **code).train(16)["env_steps"] == 48


def test_a_dotted_name_that_fits_two_parts_is_refused():
    obs = spaces.Dict({"a.b": LINE, "a": spaces.Dict(b=LINE, c=LINE)})
    with pytest.raises(et.UsageError, match=r"obs\['a'\]\['b'\] and obs\['a.b'\]"):
        et.Trainer(lambda: Toy(obs), drop_obs="a.b")


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


@pytest.mark.parametrize("agents", [["red", "blue"], [7, 8], [("a", 1), ("a", 2)], list(Side)])
def test_a_connector_can_one_hot_the_agents_ids(agents, tmp_path):
    def identify(batch):
        ids = np.eye(2, dtype=np.float32)[[agents.index(each) for each in batch["agent_id"]]]
        return batch | {"obs": np.hstack([batch["obs"], ids])}

    code = {"env_to_module": [identify]}
    trainer = et.Trainer(lambda: Crowd(agents), et.PPO(**QUICK), league=True, **code)
    trainer.train(64)
    policy = loaded(trainer, tmp_path, **code)
    assert len({policy.probabilities([0.5], agent)[0] for agent in agents}) == 2
    assert et.Trainer.load(tmp_path, env=lambda: Crowd(agents), **code).train(8)["env_steps"] == 72


class Words(spaces.Space):
    def sample(self):
        return {"count": int(self.np_random.integers(5))}

    def contains(self, x):
        return True


READERS = [
    (
        spaces.Graph(LINE, spaces.Discrete(3)),
        lambda graph: graph.nodes.sum() + np.size(graph.edges),
    ),
    (spaces.Sequence(LINE, stack=True), lambda items: items.sum()),
    (spaces.OneOf([LINE, spaces.Discrete(2)]), lambda pair: pair[0] + pair[1].sum()),
    (Words(), lambda words: words["count"]),
]


@pytest.mark.parametrize(("space", "read"), READERS)
def test_a_run_whose_connector_reads_python_objects_loads(space, read, tmp_path):
    def numbers(batch):
        return batch | {"obs": np.float32([[read(each)] for each in batch["obs"]])}

    code = {"env_to_module": [numbers]}
    trainer = et.Trainer(lambda: Toy(space), et.PPO(**QUICK), **code)
    trainer.train(8)
    assert loaded(trainer, tmp_path, **code).act(space.sample()) in range(3)
    assert et.Trainer.load(tmp_path, env=lambda: Toy(space), **code).train(8)["env_steps"] == 16


@pytest.mark.parametrize(("space", "read"), READERS[:3])
def test_a_run_whose_model_reads_python_objects_loads(space, read, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, batch):
            assert batch["past"].shape == (len(batch["obs"]), 3)
            return torch.tensor([[float(read(each))] for each in batch["obs"]])

    views = {"past": et.View(shift=[-3, -2, -1])}
    trainer = et.Trainer(lambda: Toy(space), et.PPO(**QUICK), model=Model, views=views)
    policy = loaded(trainer, tmp_path, model=Model)
    assert policy.observation_space == space
    assert policy.act(space.sample()) in range(3)


@pytest.mark.parametrize("in_obs", [False, True])
def test_a_connector_can_read_the_mask(in_obs):
    def show(batch):
        assert batch["action_mask"].any(axis=1).all()
        assert not in_obs or batch["obs"]["action_mask"].any(axis=1).all()
        return batch | {"obs": np.float32(batch["action_mask"])}

    def mask(t):
        return {"action_mask": np.int8([1, 0, t % 2])}

    obs = spaces.Dict(action_mask=spaces.MultiBinary(3))
    options = {"obs": obs, "observe": mask} if in_obs else {"info": mask}
    trainer = et.Trainer(lambda: Toy(**options), et.PPO(**QUICK), env_to_module=[show])
    assert trainer.train(8)["policies"]["policy"]["updates"] == 1


def test_a_model_is_tried_on_what_the_connectors_give():
    class Model(torch.nn.Module):
        def forward(self, batch):
            assert (batch["obs"] >= 100).all()
            return batch["obs"]

    raised = [lambda batch: batch | {"obs": abs(batch["obs"]) + 100}]
    assert (
        et.Trainer(Toy, et.PPO(**QUICK), model=Model, env_to_module=raised).train(40)["return"] == 5
    )


def test_the_example_keeps_the_masks_and_the_log_probabilities():
    learner = [et.OnEpisodes(merge_repeats)]
    trainer = et.Trainer(TAXI, et.PPO(**QUICK, lr=0, discount_by="env_step"), learner=learner)
    assert trainer.train(256)["policies"]["policy"]["kl"] == pytest.approx(0, abs=1e-6)


def rebuilt_without(lost, only_first=False):
    def rebuild(chunk):
        outputs = {key: chunk.get_extra_model_outputs(key) for key in chunk.extra_model_outputs}
        return et.SingleAgentEpisode(
            chunk.id_,
            observations=chunk.get_observations(),
            actions=chunk.get_actions(),
            rewards=chunk.get_rewards(),
            infos=[{key: info[key] for key in info if key != lost} for info in chunk.get_infos()],
            extra_model_outputs={key: outputs[key] for key in outputs if key != lost},
            terminated=chunk.is_terminated,
            t_started=0 if lost == "history" else chunk.t_started,
            len_lookback_buffer=0,
        )

    count = 1 if only_first else 99
    return et.OnEpisodes(lambda chunks: [*map(rebuild, chunks[:count]), *chunks[count:]])


def masked(every=1):
    return Toy(observe=counting, info=lambda t: {} if t % every else {"action_mask": [1, 0, 1]})


@pytest.mark.parametrize("only_first", [False, True])
@pytest.mark.parametrize(
    ("lost", "env", "algorithm"),
    [
        ("action_logp", masked, et.PPO(**QUICK)),
        ("action_mask", masked, et.PPO(**QUICK)),
        ("action_mask", lambda: masked(every=2), et.PPO(**QUICK)),
        ("action_mask", masked, et.DQN()),
        ("state_out", masked, et.PPO(**QUICK, lstm=2)),
        ("history", masked, et.PPO(rollout_steps=3, lstm=2)),
        ("global_state", masked, et.PPO(**QUICK, central_critic=True)),
    ],
)
def test_rebuilt_episodes_must_keep_what_training_reads(lost, env, algorithm, only_first):
    trainer = et.Trainer(env, algorithm, learner=[rebuilt_without(lost, only_first)], num_envs=2)
    with pytest.raises(et.UsageError, match=f"OnEpisodes.*without.*{lost}"):
        trainer.train(12)


def test_rebuilt_episodes_may_lose_what_training_does_not_read():
    def result(learner):
        trainer = et.Trainer(masked, et.DQN(learning_starts=0, hidden=4), learner=learner)
        trainer.train(20)
        return weights_of(trainer)

    assert result([rebuilt_without("action_logp")]) == result([et.OnEpisodes(list)])


def test_a_subclass_of_on_episodes_gets_episodes():
    class Lengths(et.OnEpisodes):
        def __init__(self):
            self.seen = []

        def __call__(self, chunks):
            self.seen += [len(chunk) for chunk in chunks]
            return chunks

    trainer = et.Trainer(Toy, et.PPO(**QUICK), learner=[lengths := Lengths()], num_envs=1)
    trainer.train(12)
    assert lengths.seen == [5, 5, 2]
    assert "Lengths()" in str(trainer.pipelines)
    with pytest.raises(et.UsageError, match="Lengths belongs in learner="):
        et.Trainer(Toy, env_to_module=[lengths])
