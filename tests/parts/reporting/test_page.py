"""The report's curves, and its page in a real browser."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import everyturn as et
from everyturn.parts.evaluation.intervals import t_interval
from everyturn.parts.evaluation.text import column
from everyturn.parts.reporting.curves import band, grouped
from everyturn.parts.reporting.page import Page, _bars
from tests.parts.evaluation.test_rankings import Numbers
from tests.toys import QUICK

HOSTILE = "<img src=x onerror=alert(1)>"
Hostile = partial(Numbers, lambda own, others, seat: own - others[0], [f"</script>{HOSTILE}", "b"])
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def test_a_band_is_the_interval_of_the_seeds_that_got_that_far():
    curves = [
        np.array([[0, 1, 2], [1, 1, 1]]),
        np.array([[0, 1], [3, 5]]),
        np.array([[0, 1], [8, 0]]),
    ]
    steps, means, *ends = band(curves)
    assert (steps.tolist(), means.tolist()) == ([0, 1, 2], [4, 2, 1])
    assert np.array(ends)[:, 0] == pytest.approx(t_interval([1, 3, 8])) and np.isnan(ends[0][2])
    assert band([np.arange(2000.0).reshape(2, -1)])[:2, 0].tolist() == [2, 1002]  # of five rows


def test_the_page_has_the_episode_that_was_scored(cli):
    with et.Trainer("CartPole-v1", et.PPO(**QUICK), num_envs=1, out="run") as trainer:
        trainer.train(64)
    cli("report", "run", "--episodes", 2, "--explore", "--baseline", "random")
    text = Path("report.html").read_text("utf-8")
    data = json.loads(re.search(r'id="data".*?>(.*?)</script>', text)[1])
    episode = data["episodes"][0]
    length = trainer.evaluate(1, explore=True)["return"]
    assert sum(x["reward"] for x in episode["decisions"]) == len(episode["frames"]) - 1 == length
    first = episode["decisions"][0]
    obs = np.float32([[x for name, x in first["numbers"] if name.startswith("obs")]])
    assert [first["value"]] == pytest.approx(trainer.policy().values(obs), abs=1e-4)
    odds = trainer.policy().probabilities(obs[0])
    assert [x for _, x in first["probabilities"]] == pytest.approx(odds, abs=1e-4)
    assert "belongs to the run" in cli("report", "run", "--out", "run/metrics.jsonl", fails=True)
    cli("report", "run", "--episodes", 1, "--no-frames")  # an earlier report is replaced
    Path("report.html").write_text("<p>My own</p>")
    assert "is no report" in cli("report", "run", fails=True)


def test_unlikely_actions_share_a_bar_unless_one_was_taken():
    odds = np.array([0.9991, 0, 0.0002, 0.0003, 0.0004])  # the second is masked
    assert _bars(odds, 5, 1) == [["1", 0.9991], ["5", 0.0004], ["2 more", 0.0005]]


def test_a_column_has_one_precision_and_names_stay_text_in_latex(tmp_path):
    figures = [(1.7, [1.2, 2.2]), (1.21, [0.87, 1.55]), (3, None), (None, None)]
    assert column(figures) == ["1.70 (1.20 to 2.20)", "1.21 (0.87 to 1.55)", "3.00", "-"]
    et.compare("CartPole-v1", {r"[a]_&%\b{}": "random"}, 2).save(tmp_path / "table.tex")
    assert "\n" r"{[}a{]}\_\&\%\textbackslash{}b\{\} & " in (tmp_path / "table.tex").read_text()


def test_two_algorithms_get_a_verdict_beside_a_baseline(cli):
    for name, algorithm in (("ppo", et.PPO(**QUICK)), ("dqn", et.DQN())):
        et.Trainer("CartPole-v1", algorithm, num_envs=1).save(name)
    cli("report", "ppo", "D=dqn", "--baseline", "random", "--episodes", 2, "--no-frames")
    data = json.loads(
        re.search(r'id="data".*?>(.*?)</script>', Path("report.html").read_text("utf-8"))[1]
    )
    assert re.search(r"\bD .*ppo", data["verdicts"][2])
    assert "minus that of random" in data["method"] and "for 0 steps" in data["training"]
    assert [(x, y[0][0][0]) for x, y in data["diagnoses"]] == [
        (name, "No update yet") for name in ("ppo", "D")
    ]
    settings = [row[0] for row in data["settings"]]
    assert "algo" in settings and "sequence_length" not in settings


def test_a_longer_run_is_no_further_seed_and_all_that_differs_is_shown(tmp_path):
    def run(name, steps=8, **settings):
        settings |= {"num_envs": 1, "out": tmp_path / name, "eval_every": 100, "eval_episodes": 1}
        with et.Trainer(
            Numbers,
            et.PPO(**QUICK),
            env_args={"pay": Hostile.args[0]} | settings.pop("more", {}),
            **settings,
        ) as trainer:
            trainer.train(steps)
        return tmp_path / name

    short, long = run("short", eval_opponent="random"), run("long", 24, eval_opponent="random")
    other = run("other", more={"agents": "xy"}, eval_opponent=str(short))
    data = Page(groups := grouped([short, long, other]), "evaluation/win_rate")._data
    assert list(groups.values()) == [[short], [long], [other]]
    rows = {name: cells for name, *cells in data["settings"]}
    assert (rows["steps"], rows["env_args.agents"]) == (["8", "24", "8"], ["", "", "xy"])
    labels = [label for _, label, _ in data["curves"][0][1]]
    assert labels[1:] == [f"{long}, against random", f"{other}, against {short}"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium on the PATH.")
def test_the_page_works_offline_and_names_stay_text(cli):
    from playwright.sync_api import sync_playwright

    for name, lr in ((HOSTILE, 1e-3), ("plain", 2e-3)):
        with et.Trainer(Hostile, et.PPO(lr=lr, **QUICK), num_envs=1, out=name) as trainer:
            trainer.train(16)
    cli("report", HOSTILE, "plain", "--env", f"{__name__}:Hostile", "--episodes", 2)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, events = browser.new_page(offline=True), []
        for kind in ("pageerror", "dialog", "request"):
            page.on(kind, lambda event: events.append(event))
        page.goto(Path("report.html").resolve().as_uri())
        assert len(events) == 1 and page.locator("main img").count() == 0  # the page's own request
        for place in ("#scores", "#curves", "#payoffs", "#agents", "#timeline", "#settings"):
            assert HOSTILE in page.text_content(place), place
        assert re.match(rf"{re.escape(HOSTILE)}.*Not checked: ", page.text_content("#diagnoses"))
        assert "lr0.0010.002" in page.text_content("#settings")
        page.click("#next")
        assert page.text_content("#agents") == "The episode is over."
        page.select_option("#metric", "episode_length")
        assert page.text_content("#curves .ytitle") == "episode_length" and len(events) == 1
