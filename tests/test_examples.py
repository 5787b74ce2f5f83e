import ast
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import everyturn as et

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "agents_that_die": "archer_0",
    "attention": "return",
    "auxiliary_loss": "reward_error",
    "discrete_sac": "wins against random",
    "dots_and_boxes": "against itself",
    "happo": "return",
    "job_shop": "return_per_time",
    "merge_repeats": "return",
    "messages": "without messages",
    "novelty_bonus": "CuriousPPO return",
    "predators_and_prey": "prey: ",
    "rainbow": "return",
    "self_imitation": "return",
    "serve_and_retrain": "The logs earned",
    "shared_trunk": "wins against random",
    "td3": "return",
    "three_in_a_row": "against itself",
    "three_player_cards": "the exploitability is",
    "two_against_two": "against the scripted team",
    "workshop": "an hour",
    "world_model": "return",
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs(path, capsys):
    if path.with_suffix(".mjs").exists() and not shutil.which("node"):
        pytest.skip("Its simulator needs Node.js.")
    runpy.run_path(str(path))["main"](steps=1200)
    assert PRINTS[path.stem] in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_uses_public_names_alone(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = {each.module for each in nodes if isinstance(each, ast.ImportFrom)}
    modules |= {x.name for each in nodes if isinstance(each, ast.Import) for x in each.names}
    assert {name for name in modules if name.startswith("everyturn.")} <= {"everyturn.toolkit"}
    names = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
    assert [name for name in names if name.startswith("_") and not name.endswith("__")] == []


@pytest.mark.parametrize(
    "name", ["attention", "happo", "messages", "rainbow", "self_imitation", "world_model"]
)
def test_an_example_with_its_own_loop_resumes_and_loads(name, tmp_path):
    with runpy.run_path(str(EXAMPLES / f"{name}.py"))["trainer"](out=tmp_path) as trainer:
        trainer.train(1024)
    (algorithm,) = trainer._builder.algorithms.values()
    code = {"env": trainer._env, "algorithm": type(algorithm)}
    again = et.Trainer.load(tmp_path, **code, **({"assign": str} if name == "happo" else {}))
    if name == "self_imitation":
        torch.testing.assert_close(
            *(dict(x._learners["policy"].sampler.best) for x in (again, trainer))
        )
    for each in trainer._policy_set.policies:
        policy = et.load_policy(tmp_path, each, algorithm=type(algorithm))
        obs = policy.observation_space.sample()
        assert (
            policy.probabilities(obs).tolist() == trainer.policy(each).probabilities(obs).tolist()
        )
    assert again.train(512)["env_steps"] == 1536
