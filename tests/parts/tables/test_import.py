"""Tables become the steps that the rules of the log give, and policies speak their labels."""

import datetime
import io
import math

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.parts.datasets import parquet
from everyturn.parts.evaluation.rules import RuleActor
from tests.parts.remote.test_serve import serving

PLANT = """\
run,at,temp,shift,valve,gain,chance,allowed,cost
1,2024-01-13 08:00,20.5,day,open,1,0.5,open|shut,10
1,2024-01-13 09:00,21.5,day,shut,2,0.25,shut|hold,20
1,2024-01-13 11:00,22.5,night,open,4,1,open,30
2,2024-01-14 08:00,30.5,night,shut,8,0.5,open|shut,40
2,2024-01-14 08:30,31.5,day,shut,16,0.5,open|shut,50
"""
COLUMNS = {"episode": "run", "obs": ["temp", "shift"], "action": "valve", "reward": "gain"}
FULL = COLUMNS | {"time": "at", "probability": "chance", "mask": "allowed", "info": "cost"}
FULL |= {"ends": "truncated"}


def frame(text=PLANT):
    return pd.read_csv(io.StringIO(text))


def imported(folder, text=PLANT, out="data", columns=FULL, **options):
    (folder / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return et.import_table(folder / "table.csv", folder / out, **columns | options)


def stored(dataset):
    return [path.read_bytes() for path in parquet.parts_in(dataset.paths[0])]


def steps(dataset, *names):
    found = pd.json_normalize(pd.read_parquet(dataset).to_dict("records"))
    return found[list(names)].to_numpy().tolist()


def test_the_last_row_of_a_truncated_episode_is_only_its_final_observation(tmp_path, capsys):
    dataset = imported(tmp_path)
    batch = et.to_batch(dataset)
    assert batch["obs"]["temp"].tolist() == [20.5, 21.5, 30.5]
    assert batch["new_obs"]["temp"].tolist() == [21.5, 22.5, 31.5]
    assert batch["obs"]["shift"].tolist() == [0, 0, 1]  # day, night
    assert batch["actions"].tolist() == [1, 2, 2]  # hold, open, shut
    assert batch["action_mask"].tolist() == [[0, 1, 1], [1, 0, 1], [0, 1, 1]]
    assert (batch["rewards"].tolist(), batch["truncateds"].tolist()) == ([1, 2, 8], [0, 1, 1])
    assert batch["elapsed"].tolist() == [3600, 7200, 1800]
    assert np.exp(batch["action_logp"]) == pytest.approx([0.5, 0.25, 0.5])
    assert next(iter(dataset)).get_infos() == [{}, {"cost": 10}, {"cost": 20}]
    assert dataset.has_probabilities
    printed = capsys.readouterr().out
    assert "one of hold, open, shut" in printed
    assert "which supply only the final observation: 2" in printed


def test_flags_outrank_ends_and_a_row_without_an_action_closes_its_episode(tmp_path):
    text = "e,x,a,r,won\nA,1,0,1,0\nA,2,5,2,yes\nB,3,5,4,no\nB,4,0,8,0\nB,5,,16,\n"
    columns = {"episode": "e", "obs": "x", "action": "a", "reward": "r", "terminated": "won"}
    with pytest.raises(
        et.UsageError, match="row 4, column 'e': nothing says how this episode ends"
    ):
        imported(tmp_path, text, columns=columns)
    dataset = imported(tmp_path, text, columns=columns, ends="truncated")
    assert steps(dataset, "obs.x", "new_obs.x", "rewards", "terminateds", "truncateds") == [
        [1, 2, 1, False, False],
        [2, 2, 2, True, False],  # with no final observation, the last one stands in
        [3, 4, 4, False, False],
        [4, 5, 24, False, True],  # 8 + 16
    ]
    assert not dataset.has_probabilities
    assert "action_logp" not in pd.read_parquet(dataset)


def test_every_source_and_order_of_rows_gives_the_same_files(tmp_path):
    typed = frame().sample(frac=1, random_state=1).astype({"shift": "category", "run": float})
    typed["at"], typed["allowed"] = pd.to_datetime(typed["at"]), typed["allowed"].str.split("|")
    typed.to_parquet(tmp_path / "table.parquet")
    sources = {"frame": typed, "file": tmp_path / "table.parquet", "dict": frame().to_dict("list")}
    expected = stored(imported(tmp_path))
    for name, source in sources.items():
        assert stored(et.import_table(source, tmp_path / name, **FULL)) == expected


def naive_steps(rows, terminated):
    """Plays the rows of one episode in the order of time, an agent at a time."""
    found, last_tick = [], 0
    moments = sorted({row["t"] for row in rows if row["a"] is not None})
    for agent in sorted({row["who"] for row in rows}):
        step = None
        for row in sorted((x for x in rows if x["who"] == agent), key=lambda x: x["t"]):
            tick = sum(moment < row["t"] for moment in moments)
            if row["x"] is not None and step:
                step |= {"new": row["x"], "ticks": tick - step["tick"]}
            if row["a"] is not None:
                found.append(step := {"who": agent, "x": row["x"], "r": 0, "tick": tick})
            if step:
                step["r"] += row["r"]
            last_tick = max(last_tick, tick + (row["a"] is not None))
    if terminated:
        found = [{"new": x["x"], "ticks": last_tick - x["tick"]} | x for x in found]
    return [[x["who"], x["x"], x["new"], x["r"], x["ticks"]] for x in found if "new" in x]


@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_agents_that_come_go_and_wait_get_the_steps_of_a_naive_model(ends, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROWS_PER_FILE", 40)
    rng, episodes = np.random.default_rng(0), []
    for number in range(30):
        episodes.append(rows := [])
        for who in ['a"', "b\\", "cé"][: rng.integers(1, 4)]:
            times = np.sort(rng.choice(8, rng.integers(1, 6), replace=False)).tolist()
            for t in times:
                pays, final = rng.random() < 0.3, t == times[-1] and rng.random() < 0.5
                x, a = None if pays else rng.random(), None if pays or final else t % 2
                rows.append({"e": number, "who": who, "t": t, "x": x, "a": a, "r": t + 1})
    table = pd.DataFrame([row for rows in episodes for row in rows]).sample(frac=1, random_state=0)
    columns = {"episode": "e", "agent": "who", "time": "t", "obs": "x", "action": "a"}
    dataset = et.import_table(table, tmp_path / "data", reward="r", ends=ends, **columns)
    expected = [naive_steps(rows, ends == "terminated") for rows in episodes]
    found = steps(dataset, "agent_id", "obs.x", "new_obs.x", "rewards", "durations")
    assert found == [step for each in expected for step in each]
    if ends == "terminated":  # then every reward counts, also those before a first action
        kept = [rows for rows, each in zip(episodes, expected, strict=True) if each]
        assert [x.get_return() for x in dataset] == [sum(x["r"] for x in rows) for rows in kept]
    again = pd.read_parquet(et.write_dataset(dataset, tmp_path / "again"))
    same = [name for name in again if not name.endswith("_notes")]
    pd.testing.assert_frame_equal(again[same], pd.read_parquet(dataset)[same])


def test_a_waiting_player_ends_with_the_game_and_a_payment_keeps_its_time(tmp_path):
    text = "g,p,t,x,a,r,over\n1,X,0,1,0,1,0\n1,O,2,2,1,0,0\n1,X,3,,,2,\n1,O,8,3,1,4,1\n"
    columns = {"episode": "g", "agent": "p", "time": "t", "obs": "x", "action": "a", "reward": "r"}
    dataset = imported(tmp_path, text, columns=columns, terminated="over", ends="truncated")
    assert steps(dataset, "agent_id", "terminateds") == [["O", False], ["O", True], ["X", True]]
    buffer = et.ReplayBuffer(10)
    buffer.add(dataset)
    batch = buffer.sample(64, discount_by="time", horizon=4.0)
    # X's own row counts when its step closes, at 8. The later row pays at 3.
    weighed = math.exp(-8 / 4) + 2 * math.exp(-3 / 4)
    assert batch["rewards"][batch["agent_id"] == "X"][0] == pytest.approx(weighed)


def test_columns_fill_given_spaces_and_the_policy_plays_in_their_environment(tmp_path):
    text = "e,x,v,a,w,push,r,may_left\n1,1,2,3,4,right,1,no\n1,5,6,7,8,left,1,yes\n"
    columns = {"episode": "e", "obs": list("xvaw"), "action": "push", "reward": "r"}
    columns |= {"ends": "terminated", "env": "CartPole-v1"}
    with pytest.raises(et.UsageError, match="list them in order"):
        imported(tmp_path, text, columns=columns)
    columns["categories"] = {"push": ["right", "left"]}
    batch = et.to_batch(imported(tmp_path, text, "masked", columns, mask={"left": "may_left"}))
    assert (batch["obs"].tolist(), batch["obs"].dtype) == ([[1, 2, 3, 4], [5, 6, 7, 8]], np.float32)
    assert (batch["actions"].tolist(), batch["action_mask"].tolist()) == ([0, 1], [[1, 0], [1, 1]])
    dataset = imported(tmp_path, text, columns=columns)
    trainer = et.Trainer(None, et.BC(hidden=(4,)), dataset=dataset, compile=False)
    trainer.train(2)
    policy = trainer.policy()
    assert trainer.evaluate(episodes=1) == et.evaluate("CartPole-v1", policy, episodes=1)
    code = policy.act(np.float32([1, 2, 3, 4]))
    assert policy.act({"x": 1, "v": 2, "a": 3, "w": 4}) == ["right", "left"][code]


def test_a_given_dict_is_filled_by_key_and_refuses_what_lies_outside(tmp_path):
    seen = spaces.Dict(at=spaces.Box(0, 1, (2,)), gear=spaces.Discrete(3, start=1))
    columns = {"episode": "e", "obs": {"gear": "g", "at": ["y", "x"]}, "action": "a", "reward": "r"}
    columns |= {"observation_space": seen, "action_space": spaces.Box(0, 0.3, (1,))}
    text, columns["ends"] = "e,x,y,g,a,r\n1,0.5,2,3,0.3,1\n", "terminated"
    found = et.to_batch(imported(tmp_path, text, columns=columns))["obs"]
    assert (found["at"].tolist(), found["gear"].tolist()) == ([[2, 0.5]], [3])
    for old, new, cell in ((",3,", ",4,", "'g': '4'"), ("0.3", "0.31", "'a': '0.31'")):
        with pytest.raises(et.UsageError, match=f"row 2, column {cell} is outside"):
            imported(tmp_path, text.replace(old, new), "other", columns)


def test_a_loaded_policy_acts_on_named_rows_and_answers_in_labels(tmp_path):
    table = pd.DataFrame({"shift": ["day", "night"] * 32, "free": [True, True, True, False] * 16})
    table["valve"] = np.where(table["shift"] == "day", 50, np.where(table["free"], 100, 0))
    table["dose"] = np.where(table["shift"] == "day", 2.5, 7.5)
    table = table.assign(run=1, gain=0, at=pd.Timestamp("2024-01-13"))
    columns = {
        "obs": ["shift", "at"],
        "action": ["valve", "dose"],
        "mask": {"valve": {100: "free"}},
    }
    dataset = et.import_table(table, tmp_path / "data", **COLUMNS | columns, ends="terminated")
    trainer = et.Trainer(None, et.BC(lr=0.02, hidden=(16,)), dataset=dataset, compile=False)
    trainer.train(64 * 150)
    trainer.save(tmp_path / "run")
    policy = et.load_policy(tmp_path / "run")
    row = {"shift": "Night", "at": "2024-01-13 00:00", "free": True, "other": None}
    assert policy.act(row) == {"valve": 100, "dose": pytest.approx(7.5, abs=1.5)}
    assert policy.act(table.iloc[0])["valve"] == 50
    assert policy.act_batch(table[:4])["valve"].tolist() == [50, 100, 50, 0]
    with pytest.raises(et.UsageError, match="no 'nite' in its column 'shift'"):
        policy.act(row | {"shift": "nite"})
    with pytest.raises(et.UsageError, match="The row has no 'free'"):
        policy.act({"shift": "day", "at": "2024-01-13"})


def test_a_rule_gets_named_rows_and_answers_in_labels(tmp_path):
    dataset, asked = imported(tmp_path, obs=["temp", "shift", "at"]), []

    def rule(agent, row):
        asked.append(row)
        return row["allowed"][0]

    ((log,),) = dataset._blocks()
    actor = RuleActor("rule", AgentSpaces.shared(*dataset.spaces[0]), rule)
    assert actor.act(log, log.closed(), None).sent[0].tolist() == [1, 0, 1]
    nine = datetime.datetime(2024, 1, 13, 9)
    assert asked[1] == {"at": nine, "shift": "day", "temp": 21.5, "allowed": ["hold", "shut"]}


LATER = """\
run,at,temp,shift,valve,gain,chance,allowed,cost
1,2024-02-01 08:00,1,NIGHT,boost,1,1,boost|shut,0
1,2024-02-01 09:00,2,dawn,shut,1,1,shut,0
1,2024-02-01 10:00,3,dawn,shut,1,1,shut,0
"""


@pytest.mark.parametrize("how", ["append", "list"])
def test_new_categories_leave_the_meaning_of_old_rows_as_it_is(how, tmp_path):
    first = imported(tmp_path)
    before = stored(first)
    later = imported(tmp_path, LATER, "data" if how == "append" else "later", append=True)
    both = later if how == "append" else et.read_dataset([first, later])
    batch = et.to_batch(both)
    assert stored(first)[:1] == before
    assert batch["obs"]["shift"].tolist() == [0, 0, 1, 1, 2]  # day, night, dawn
    assert batch["actions"].tolist() == [1, 2, 2, 3, 2]  # hold, open, shut, boost
    assert batch["action_mask"][2:].tolist() == [[0, 1, 1, 0], [0, 0, 1, 1], [0, 0, 1, 0]]
    trainer = et.Trainer(None, et.BC(hidden=(4,)), dataset=both, compile=False)
    trainer.train(5)
    assert trainer.policy().act({"temp": 0, "shift": "dawn", "allowed": "boost"}) == "boost"


def test_a_run_reads_another_table_in_its_own_labels_or_refuses_it(tmp_path):
    trainer = et.Trainer(None, et.BC(hidden=(4,)), dataset=imported(tmp_path), compile=False)
    trainer.train(3)
    trainer.save(tmp_path / "run")
    fewer = imported(tmp_path, PLANT.replace("|hold", "").replace("day", "night"), "fewer")
    assert et.Trainer.load(tmp_path / "run", dataset=fewer).train(3)["env_steps"] == 6
    with pytest.raises(et.UsageError, match=r"valve \[.*'boost'"):
        et.Trainer.load(tmp_path / "run", dataset=imported(tmp_path, LATER, "later")).train(3)


def test_a_server_speaks_in_rows_and_labels_and_its_log_joins_the_table(tmp_path):
    dataset = imported(tmp_path)
    with et.Trainer(None, et.BC(hidden=(4,)), dataset=dataset, compile=False) as trainer:
        trainer.train(3)
        trainer.save(tmp_path / "run")
    row = {"temp": 20, "shift": "night", "allowed": ["shut"]}
    server = serving(tmp_path / "run", log=tmp_path / "data")
    with server as url, et.Client(url) as client, client.episode() as sim:
        assert sim.act("agent", row, time=0) == "shut"
        sim.end("agent", row, time=1)
    batch = et.to_batch(et.read_dataset(tmp_path / "data"))
    assert (batch["actions"].tolist(), batch["obs"]["shift"][-1]) == ([1, 2, 2, 2], 1)


def test_an_append_counts_known_episodes_and_refuses_other_columns(tmp_path, capsys):
    imported(tmp_path)
    before = stored(dataset := imported(tmp_path, LATER, append=True))
    assert "had already, and which are added as new ones: 1\n" in capsys.readouterr().out
    with pytest.raises(et.UsageError, match="cannot be added"):
        imported(tmp_path, obs="temp", append=True)
    assert stored(dataset) == before


EUROPEAN = PLANT.replace(",", ";").replace(".", ",")
SAVED_FORMS = {
    "semicolons": (EUROPEAN, {"delimiter": ";", "decimal": ","}, 'as in delimiter=";"'),
    "decimal commas": (EUROPEAN.replace(";", "\t"), {"delimiter": "tab", "decimal": ","}, "tab"),
    "title": ("Plant 4\n\n" + PLANT, {"skip_rows": 2}, "skip_rows="),
    "utf-16": (PLANT.encode("utf-16"), {"encoding": "utf-16"}, "encoding="),
    "dates": (
        PLANT.replace("2024-01-13", "13/01/2024").replace("2024-01-14", "14/01/2024"),
        {"time_format": "%d/%m/%Y %H:%M"},
        "row 2, column 'at'.*time_format=",
    ),
    "windows": ("\ufeff" + PLANT.replace("\n", "\r\n"), {}, None),
    "empty rows": (PLANT.replace("\n2,", "\n\n,,,,,,,,\n2,") + "\n", {}, None),
    "header": (PLANT.replace("run,at,temp", "Run, AT ,Temp"), {}, None),
    "whole numbers": (PLANT.replace("\n1,", "\n1.0,", 1).replace(",10\n", ",1e1\n"), {}, None),
    "padding": (PLANT.replace(",", " , ").replace("|", " | "), {}, None),
}


@pytest.mark.parametrize(("text", "options", "hint"), SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_a_saved_form_gives_the_same_dataset_or_names_its_option(text, options, hint, tmp_path):
    if hint:
        with pytest.raises(et.UsageError, match=hint):
            imported(tmp_path, text)
    assert stored(imported(tmp_path, text, **options)) == stored(imported(tmp_path, out="clean"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("30.5", "", "row 5, column 'temp': the value is missing"),
        ("30.5", "#N/A", "row 5, column 'temp': the value is missing"),
        ("30.5", "inf", "row 5, column 'temp': 'inf' is not finite"),
        ("30.5", "30 C", "row 5, column 'temp': '30 C' is not a number"),
        (
            "20.5",
            "unknown",
            "row 3, column 'temp': '21.5' is not a word, unlike 'unknown' in row 2",
        ),
        ("20.5", '"20,5"', "row 2, column 'temp': '20,5' is no number, date or word.*decimal="),
        ("shut,2,", ",2,", "row 3, column 'valve': the value is missing"),
        ("shut,8,", "shut,,", "row 5, column 'gain': the value is missing"),
        ("2,2024-01-14 08:00", ",2024-01-14 08:00", "row 5, column 'run': the value is missing"),
        ("14 08:30", "14 08:00", "row 6, column 'at': the episode has the same time in row 5"),
        ("2024-01-14 08:30", "14.1.2024", "row 6, column 'at': '14.1.2024' is not a date"),
        ("shut|hold", "open", "row 3, column 'valve': the mask of this row forbids 'shut'"),
        ("0.25", "0", "row 3, column 'chance': '0' is no probability"),
        ("0.25", "25", "row 3, column 'chance': '25' is no probability"),
        ("0.25", "", "row 3, column 'chance': the value is missing"),
        (
            "31.5,day",
            "31.5,Day",
            "row 6, column 'shift': 'Day' looks like another spelling of 'day'",
        ),
        ("31.5,day", "31.5,day\0", "row 6, column 'shift': .* looks like another spelling"),
        ("\n2,2024-01-14 08:00,30.5", "\n\n \n2,2024-01-14 08:00,", "row 7, column 'temp'"),
        (",40\n", "\n", "Row #5: Expected 9 columns, got 8"),
        (",30\n", ',"30\n', "row 4, column 'cost': its quote encloses whole rows"),
        (",cost", ",temp", "2 columns called 'temp'"),
        (",gain", ",gains", "no column 'gain'.*Did you mean 'gains'"),
    ],
)
def test_a_bad_cell_is_named_and_nothing_is_left(old, new, message, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROWS_PER_FILE", 2)  # so that a file is written first
    assert PLANT.count(old) == 1
    with pytest.raises(et.UsageError, match=message):
        imported(tmp_path, PLANT.replace(old, new), "new/data")
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


def test_dates_that_do_not_fit_their_format_are_refused(tmp_path):
    text, options, _ = SAVED_FORMS["dates"]
    with pytest.raises(et.UsageError, match=r"row 6, column 'at': .* has a short year"):
        imported(tmp_path, text.replace("2024 08:30", "24 08:30"), **options)
    with pytest.raises(et.UsageError, match=r"row 2, column 'at': .* no date in the format %d/%m"):
        imported(tmp_path, text, time_format="%d/%m")


def test_the_action_is_no_observation_in_any_spelling(tmp_path):
    with pytest.raises(et.UsageError, match="'Valve' is the action"):
        imported(tmp_path, obs=["temp", "Valve"])


def test_the_command_takes_lists_and_names_flags_in_its_errors(cli, tmp_path):
    (table := tmp_path / "t.csv").write_text(EUROPEAN)
    words = ["import", table, "--out", tmp_path / "cli", "--obs", "temp,shift", "--delimiter", ";"]
    words += [x for key, each in FULL.items() if key != "obs" for x in (f"--{key}", each)]
    assert 'with --decimal ","' in cli(*words, fails=True)
    cli(*words, "--decimal", ",")
    assert "['hold', 'open', 'shut']" in cli("inspect", tmp_path / "cli")
    assert stored(et.read_dataset(tmp_path / "cli")) == stored(imported(tmp_path))
