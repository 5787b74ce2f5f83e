"""An update gives the same weights eagerly, compiled, and as a CUDA graph."""

import os
from pathlib import Path

import pytest
import torch

import everyturn as et
from everyturn.learning import graphs
from tests.toys import QUICK, network_of

needs_compiler = pytest.mark.skipif(not graphs.has_compiler(), reason="no C++ compiler")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
RUNS = [
    (
        "openspiel:tic_tac_toe",
        et.PPO(
            rollout_steps=9,
            minibatch_size=16,
            epochs=2,
            hidden=8,
            entropy=0.1,
            lr=[(0, 0.01), (99, 0)],
        ),
    ),
    (
        "CartPole-v1",
        et.DQN(learning_starts=20, batch_size=16, hidden=8, prioritized=True, target_every=5),
    ),
    ("Pendulum-v1", et.SAC(learning_starts=50, batch_size=16, hidden=8, tau=0.1)),
]


def trained(env, algorithm, **settings):
    trainer = et.Trainer(env, algorithm, num_envs=3, **settings)
    trainer.train(81)
    return trainer


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_compiler), pytest.param("cuda", marks=needs_gpu)]
)
@pytest.mark.parametrize(("env", "algorithm"), RUNS)
def test_a_graph_equals_the_eager_update(env, algorithm, device):
    eager, graph = (trained(env, algorithm, compile=each, device=device) for each in (False, True))
    torch.testing.assert_close(
        network_of(graph).state_dict(), network_of(eager).state_dict(), atol=1e-4, rtol=1e-3
    )
    expected, found = (each.train(0)["policies"]["policy"] for each in (eager, graph))
    assert found.pop("return") == expected.pop("return")
    assert found == pytest.approx(expected, abs=1e-3, rel=1e-3)
    assert len(graph._learners["policy"].updater.graph._graphs) == 1  # though the rows varied
    if device == "cpu":
        built = {
            path: path.stat().st_mtime_ns for path in Path(os.environ["EVERYTURN_CACHE"]).iterdir()
        }
        trained(env, algorithm, compile=True, seed=1)
        assert {
            path: path.stat().st_mtime_ns for path in Path(os.environ["EVERYTURN_CACHE"]).iterdir()
        } == built


@needs_compiler
def test_a_damaged_library_is_built_again(python, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERYTURN_CACHE", str(tmp_path))
    et.Trainer("CartPole-v1", et.PPO(hidden=()), compile=True).train(72)
    (library,) = tmp_path.iterdir()
    start = library.read_bytes()[:20_000]
    library.unlink()  # this process may still map it
    library.write_bytes(start)
    code = (
        "print(et.Trainer('CartPole-v1', et.PPO(hidden=()), compile=True).train(72)['env_steps'])"
    )
    assert python(f"import everyturn as et; {code}") == "72\n"
    assert [path.stat().st_size > 20_000 for path in tmp_path.iterdir()] == [True]


@needs_compiler
def test_an_automatic_compile_that_fails_says_so_and_training_goes_on(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EVERYTURN_CACHE", str(tmp_path / "file"))
    trainer = et.Trainer("CartPole-v1", et.PPO(**QUICK), report_every=1)
    with pytest.warns(UserWarning, match="could not be compiled.*File exists"):
        assert trainer.train(10**9, lambda *_: True)["policies"]["policy"]["updates"] == 1


@needs_gpu
def test_a_run_from_a_gpu_acts_on_the_cpu(tmp_path):
    trained("CartPole-v1", et.PPO(lstm=4), device="cuda").save(tmp_path)
    assert et.load_policy(tmp_path).act([0, 0, 0, 0]) in (0, 1)


def test_without_a_compiler_the_default_is_eager_and_compile_true_says_so(monkeypatch):
    def mode(steps):
        trainer = et.Trainer("CartPole-v1", et.PPO())
        with trainer._learners.tuned(steps, 0):
            return bool(trainer._learners["policy"].updater.graph)

    assert (mode(10_000), mode(10**8)) == (False, graphs.has_compiler())
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not mode(10**8)
    with pytest.raises(et.UsageError, match=r"needs a C\+\+ compiler"):
        et.Trainer("CartPole-v1", et.PPO(), compile=True)
