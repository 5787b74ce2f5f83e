"""MultiAgentEpisode against hand-computed values. At env time t, a sees 10 + t and b 20 + t."""

import numpy as np
import pytest

from everyturn import MultiAgentEpisode
from tests.episode_model import plain

S, OWN = slice, {"env_steps": False}
# The actions, the rewards, who observes, and the end flags.
S1 = {"a": 1}, {"a": 1.0}, "b", {}
S2 = {"b": 2}, {"a": 2.0, "b": 4.0}, "a", {}
S3 = {"a": 3}, {"a": 8.0, "b": 16.0}, "b", {}
S4 = {"b": 4}, {"a": 32.0, "b": 64.0}, "b", {}
F = {"b": 2}, {"a": 2.0, "b": 4.0}, "b", {"terminateds": {"__all__": True}}
A1 = {"a": 1}, {"a": 1.0}, "a", {}
A2 = {"a": 2}, {"a": 2.0}, "a", {}


def go(episode, *steps):
    for actions, rewards, observers, flags in steps:
        t = episode.env_t + 1
        episode.add_env_step(
            {agent: {"a": 10, "b": 20}[agent] + t for agent in observers},
            actions,
            rewards,
            {agent: {"t": t} for agent in observers},
            extra_model_outputs={agent: {"v": action / 10} for agent, action in actions.items()},
            **flags,
        )
    return episode


def play(*steps, first="a"):
    episode = MultiAgentEpisode("game")
    obs = {agent: {"a": 10, "b": 20}[agent] for agent in first}
    episode.add_env_reset(observations=obs, infos={agent: {"t": 0} for agent in first})
    return go(episode, *steps)


def own(episode, agent="a"):
    member = episode.agent_episodes[agent]
    return list(member.observations), list(member.actions), list(member.rewards)


def everything(e):
    getters = (
        e.get_observations,
        e.get_infos,
        e.get_actions,
        e.get_rewards,
        e.get_extra_model_outputs,
    )
    members = [own(e, agent) for agent in e.agent_episodes]
    return (
        [getter(return_list=True) for getter in getters],
        members,
        e.get_terminateds(),
        e.get_return(True),
        e.env_t,
    )


def copy_of(episode):
    return MultiAgentEpisode.from_state(episode.get_state())


@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize(
    ("getter", "arguments", "options", "expected"),
    [
        ("observations", [-1], {}, {"b": 24}),
        ("actions", [0], {}, {"a": 1}),
        ("observations", [], {}, {"a": [10, 12], "b": [21, 23, 24]}),
        ("actions", [[3, 0, 1]], {}, {"a": [1], "b": [4, 2]}),
        ("actions", [S(3, 9)], {}, {"b": [4]}),
        ("actions", [S(0, None, 2)], {}, {"a": [1, 3]}),
        ("actions", [S(-1, -4, -1)], {}, {"a": [3], "b": [4, 2]}),
        ("actions", [], {}, {"a": [1, 3], "b": [2, 4]}),
        ("rewards", [], {}, {"a": [3, 40], "b": [20, 64]}),
        ("infos", [2], {}, {"a": {"t": 2}}),
        ("extra_model_outputs", ["v", 2], {}, {"a": 0.3}),
        ("extra_model_outputs", [None, 2], {}, {"a": {"v": 0.3}}),
        ("extra_model_outputs", [], {}, {"a": {"v": [0.1, 0.3]}, "b": {"v": [0.2, 0.4]}}),
        ("extra_model_outputs", ["v", -1], OWN, {"a": 0.3, "b": 0.4}),
        ("extra_model_outputs", [None, [0]], {"return_list": True}, [{"a": {"v": 0.1}}]),
        ("extra_model_outputs", ["w"], {}, KeyError),
        ("actions", [4], {}, IndexError),
        ("observations", [5], {}, IndexError),
        ("actions", [[0, 9]], {}, IndexError),
        ("actions", [], {"fill": -1}, {"a": [1, -1, 3, -1], "b": [-1, 2, -1, 4]}),
        ("actions", [-1], {"fill": "pad"}, {"a": "pad", "b": 4}),
        ("actions", [9], {"fill": 0}, {"a": 0, "b": 0}),
        ("actions", [None, ["a", "x"]], {}, {"a": [1, 3]}),
        ("actions", [0, []], {}, {"a": 1}),
        ("actions", [-2, "b"], {}, {}),
        ("actions", [], {"return_list": True}, [{"a": 1}, {"b": 2}, {"a": 3}, {"b": 4}]),
        ("actions", [S(3, 6)], {"return_list": True}, [{"b": 4}, {}, {}]),
        ("actions", [-1], {"return_list": True}, [{"b": 4}]),
        ("actions", [-1], OWN, {"a": 3, "b": 4}),
        ("rewards", [[-1, 0]], OWN, {"a": [40, 3], "b": [64, 20]}),
        ("actions", [], OWN, {"a": [1], "b": [2, 4]}),
        ("actions", [S(0, None)], OWN, {"a": [1, 3], "b": [2, 4]}),
        ("actions", [S(-3, None)], OWN | {"fill": 0}, {"a": [0, 1, 3], "b": [0, 2, 4]}),
        ("observations", [2], OWN, IndexError),
        ("observations", [2], OWN | {"fill": 0}, {"a": 0, "b": 24}),
        ("observations", [S(5, 7)], OWN, {}),
        ("actions", [], OWN | {"return_list": True}, ValueError),
    ],
)
def test_getters(getter, arguments, options, expected, numpy):
    m = play(S1, S2, S3, S4)
    get = getattr(m.to_numpy() if numpy else m, f"get_{getter}")
    if isinstance(expected, type):
        with pytest.raises(expected):
            get(*arguments, **options)
    else:
        assert plain(get(*arguments, **options)) == expected


def test_counts_returns_and_the_grid(capsys):
    m = play(S1, S2, S3, S4)
    assert (len(m), m.agent_steps(), m.get_return(), m.get_return(True)) == (4, 3, 87, 127)
    assert m.agent_episodes["a"].get_actions(-1) == 1
    assert m.get_agents_to_act() == m.get_agents_that_stepped() == {"b"}
    assert (m.agent_ids, m.cut().agent_t_started, m.agent_t_started["new"]) == (
        {"a", "b"},
        {"a": 1, "b": 2},
        0,
    )
    assert isinstance(m.to_numpy().get_actions()["a"], np.ndarray)
    assert isinstance(m.cut(1).get_actions(S(-1, None))["b"], list)
    assert m.print() is None
    assert capsys.readouterr().out == "ts 0   1   2   3   4\na   x       x\nb       x       x   x\n"
    MultiAgentEpisode(observations=[{0: 1}, {1: 1}], actions=[{0: 1}], rewards=[{}]).print()
    assert capsys.readouterr().out == "ts -1  0\n0   x\n1       x\n"


def test_all_given_data_is_lookback_even_with_an_open_action():
    m = MultiAgentEpisode(
        observations=[{"a": 10}, {"b": 21}], actions=[{"a": 1}], rewards=[{"a": 1.0}]
    )
    assert (len(m), m.get_actions(), m.get_actions(-1), m.get_actions(0, "a", **OWN)) == (
        0,
        {},
        {"a": 1},
        {"a": 1},
    )
    with pytest.raises(IndexError):
        m.get_actions(0)


@pytest.mark.parametrize("flags", [True, {"__all__": True}])
def test_the_constructor_ends_agents(flags):
    obs = [{"a": 10, "b": 20}, {"a": 11}]
    data = {
        "observations": obs,
        "actions": [{"a": 1}],
        "rewards": [{"a": 1}],
        "len_lookback_buffer": 0,
    }
    m = MultiAgentEpisode(**data, terminateds=flags, env_t_started=5, agent_t_started={"a": 3})
    assert m.get_terminateds() == {"a": True, "b": True, "__all__": True}
    assert (m.env_t, m.agent_episodes["a"].t, own(m, "b")) == (6, 4, ([20], [], []))
    assert MultiAgentEpisode(**data).get_terminateds() == {"a": False, "b": True, "__all__": False}


def test_an_open_step_crosses_a_cut_without_lookback():
    for e in (go(play(S1).cut(0), S2), play(S1, S2)[1:]):
        assert (own(e), e.get_return()) == (([10, 12], [1], [3]), 3)
        assert e.agent_episodes["a"].get_extra_model_outputs("v") == [0.1]
        assert (e.get_actions(), e.get_actions(**OWN)) == ({"b": [2]}, {"a": [1]})


def test_the_end_closes_a_step_that_crossed_a_cut_or_a_state():
    for e in (go(play(S1).cut(1), F), go(copy_of(play(S1)), F), play(S1, F)[:]):
        assert (own(e), e.get_terminateds()["a"], e.get_return()) == (([10, 10], [1], [3]), True, 7)
    assert play(S1, F).get_observations(return_list=True) == [
        {"a": 10},
        {"b": 21},
        {"a": 10, "b": 22},
    ]
    e = play(S1, (*F[:3], {"truncateds": {"__all__": True}}))
    assert (own(e), e.get_truncateds()["a"], e.is_terminated) == (([10, 10], [1], [3]), True, False)


def test_lookback_counts_each_agents_own_steps_but_the_clock_only_env_steps():
    e = play(S1, S2, S3, S4).cut(1)
    assert (
        play(S1, S2).cut(1).agent_episodes["a"].get_actions(-1)
        == e.agent_episodes["a"].get_actions(-1)
        == 1
    )
    assert e.get_actions(S(-9, None)) == {"a": [3], "b": [4]}  # a's step is open
    assert go(play(A1).cut(0), A2).get_actions(-1) == {"a": 2}
    assert go(play(S1).cut(1), S2).get_return(True) == 7


@pytest.mark.parametrize("lookback", [0, 1])
def test_the_env_clock_reaches_an_open_step_from_before_the_lookback(lookback):
    wait = {"b": 5}, {"a": 2.0}, "b", {}
    whole = play(S1, wait, wait)
    for e in (whole.cut(lookback), whole.slice(S(3, None), len_lookback_buffer=lookback)):
        assert (e.get_actions(-3), e.get_rewards(-3)) == ({"a": 1}, {"a": 5})
        assert e.get_observations(-3, neg_index_as_lookback=True) == {"a": 10}
        assert e.get_extra_model_outputs("v", S(-9, None), "a") == {"a": [0.1]}
        assert (e.get_actions(), e.agent_episodes["b"].actions.lookback) == ({}, lookback)
        for gone in (-2, [-3, -2], -4):  # b's older step was not kept
            with pytest.raises(IndexError):
                e.get_actions(gone)
        assert go(e, S2).get_rewards(-4) == {"a": 7}


def test_concat_refuses_a_chunk_whose_open_actions_differ():
    other_action, no_action = ({"a": 9}, *S1[1:]), ({}, *S1[1:])
    for mine, theirs in ((S1, other_action), (S1, no_action), (no_action, S1)):
        for later in (play(theirs).cut(), go(play(theirs).cut(), S2)):
            e = play(mine)
            with pytest.raises(ValueError, match=r"'a' at timestep 0.*open actions"):
                e.concat_episode(later)
            assert everything(e) == everything(play(mine))


def test_an_agents_own_flag_outranks_the_one_for_all():
    flags = {"terminateds": {"__all__": True}, "truncateds": {"a": True, "b": True}}
    built = MultiAgentEpisode(
        observations=[{"a": 10, "b": 20}, {"a": 11, "b": 21}],
        actions=[{"a": 1, "b": 2}], rewards=[{}], len_lookback_buffer=0, **flags,
    )  # fmt: skip
    for e in (built, play(({"a": 1, "b": 2}, {}, "ab", flags), first="ab")):
        assert e.get_truncateds() == {"a": True, "b": True, "__all__": True}
        assert not any(e.get_terminateds().values())
    e = play(({"a": 1, "b": 2}, {}, "ab", flags | {"truncateds": {"a": True}}), first="ab")
    assert e.get_terminateds() == {"a": False, "b": True, "__all__": True}


def test_both_flags_terminate_an_agent_that_left_the_constructors_data_early():
    e = MultiAgentEpisode(
        observations=[{"a": 10, "b": 20}, {"a": 11}], actions=[{"a": 1}], rewards=[{}],
        terminateds={"b": True}, truncateds={"b": True},
    )  # fmt: skip
    assert e.get_terminateds()["b"]


def test_concat_gives_the_uncut_episode():
    first = play(S1)
    first.concat_episode(go(first.cut(1), S2))
    assert everything(go(first, S3)) == everything(play(S1, S2, S3))
    whole = play(S1, S2)
    head = whole[:1]
    assert head.get_rewards() == {"a": [1]}
    head.concat_episode(whole[1:])
    assert everything(head) == everything(whole)


def test_a_whole_slice_and_a_state_are_equal_copies():
    terminal = *A2[:3], {"terminateds": {"a": True}}
    for e in (play(A1), go(play(A1).cut(0), terminal), play(S1, S2).cut(2), play(A1).cut(1)):
        e.custom_data["note"] = [1]
        for other in (e[:], copy_of(e)):
            assert (everything(other), other.custom_data, other.is_done) == (
                everything(e),
                {"note": [1]},
                e.is_done,
            )
            assert other.custom_data["note"] is not e.custom_data["note"]
    assert own(go(copy_of(play(A1).cut(1)), A2)) == ([11, 12], [2], [2])
    original = play(A1)
    go(copy_of(original), A2)
    assert own(original)[1] == [1]


def test_rewards_outside_any_step_count_in_the_return_alone():
    early = play(({"a": 1}, {"b": 2.0}, "ab", {}), ({"b": 2}, {}, "b", {}))
    assert (early.get_return(), early.get_return(True), own(early, "b")[2]) == (2, 2, [0])


def test_a_reward_after_the_end_reaches_the_last_step_unless_a_cut_has_delivered_it():
    e = play(({"a": 1}, {"a": 1.0}, "b", {"terminateds": {"a": True}}))
    rest, late = e.cut(1), ({"b": 2}, {"a": 4.0}, "b", {})
    with pytest.raises(ValueError, match=r"'a' is paid after its end.* an earlier chunk"):
        go(rest, late)
    e.concat_episode(rest)
    assert (own(go(e, late))[2], e.get_return(), e.get_terminateds()["a"]) == ([5], 5, True)
    assert (e[:1].get_return(), e[1:].get_return()) == (5, 0)


def test_the_constructor_credits_a_late_reward_unless_only_its_step_is_lookback():
    lists = {
        "observations": [{"a": 0}, {"a": 1, "b": 1}, {"b": 2}],
        "actions": [{"a": 0}, {"b": 0}],
        "rewards": [{"a": 1.0}, {"a": 4.0}],
    }
    for lookback in (0, 2):
        e = MultiAgentEpisode(**lists, len_lookback_buffer=lookback)
        assert e.agent_episodes["a"].get_rewards(-1) == 5
    with pytest.raises(ValueError, match="an earlier chunk"):
        MultiAgentEpisode(**lists, len_lookback_buffer=1)


def test_a_reward_for_all_is_refused():
    with pytest.raises(ValueError, match="'__all__' reaches no step"):
        play(({"a": 1}, {"__all__": 1.0}, "a", {}))


def test_agents_that_only_observe_stay():
    e = play(A1, first="ab")
    assert e.to_numpy().is_numpy
    assert e.cut(1).agent_ids == e[:].agent_ids == {"a", "b"}
    e = play(({"a": 1}, {}, "ab", {"terminateds": {"b": True}}))
    assert (own(e, "b"), e.get_terminateds()["b"], e.get_agents_to_act()) == (
        ([21], [], []),
        True,
        {"a"},
    )


def test_the_newer_of_two_observations_is_the_one_answered():
    e = play(({}, {"a": 5.0}, "a", {}), A2)
    assert (own(e), e.get_return(), e.get_actions(return_list=True)) == (
        ([11, 12], [2], [2]),
        7,
        [{}, {"a": 2}],
    )
    assert own(e[:0]) == ([10], [], [])


def test_mixed_ends_terminate_the_episode_and_each_agent_keeps_its_flag():
    flags = {"terminateds": {"a": True}, "truncateds": {"b": True}}
    e = play(({"a": 1}, {}, "", flags), first="ab")
    assert e.get_terminateds() == {"a": True, "b": False, "__all__": True}
    assert (e.get_truncateds(), e.agent_steps()) == ({"a": False, "b": True, "__all__": False}, 1)


def test_an_episode_with_no_reset_is_valid(capsys):
    e = MultiAgentEpisode(
        agent_module_ids={"a": "mine"}, agent_to_module_mapping_fn=lambda agent, _: agent * 2
    )
    e.print()
    assert (e.is_numpy, e.is_reset, len(e[:]), e.get_observations(), capsys.readouterr().out) == (
        False,
        False,
        0,
        {},
        "ts\n",
    )
    assert (e.module_for("a"), e.module_for("b"), play().module_for("z")) == (
        "mine",
        "bb",
        "default_policy",
    )


def test_setters_write_through_on_own_clocks_or_not_at_all():
    m = play(S1, S2, S3, S4)
    m.set_rewards(new_data={"a": 5, "b": 6}, at_indices=-1)
    m.set_extra_model_outputs(key="v", new_data={"b": [1, 2]})
    m.agent_episodes["b"].set_actions(new_data=[7, 8])
    with pytest.raises(KeyError):
        m.set_observations(new_data={"a": 0, "x": 0}, at_indices=0)
    with pytest.raises(IndexError, match="'a'"):
        m.set_actions(new_data={"b": 0, "a": 0}, at_indices=1)
    assert (m.get_rewards(), m.get_actions(None, "b"), own(m)[0]) == (
        {"a": [5, 40], "b": [20, 6]},
        {"b": [7, 8]},
        [10, 12],
    )
    assert m.get_extra_model_outputs("v", None, "b") == {"b": [1, 2]}


@pytest.mark.parametrize(
    ("steps", "misuse"),
    [
        ([S1], lambda e: go(e, ({"a": 9}, {}, "", {}))),
        ([S1], lambda e: go(e, ({"b": 2, "a": 9}, {"a": 1}, "a", {}))),
        ([S1], lambda e: go(e, ({"b": 2}, {"b": 1, "a": None}, "a", {}))),
        ([(*S1[:3], {"terminateds": {"a": True}})], lambda e: go(e, S2)),
        ([S1, F], lambda e: go(e, S3)),
        ([S1, F], lambda e: e.cut()),
    ],
)
def test_misuse_names_agent_and_timestep_and_changes_nothing(steps, misuse):
    e = play(*steps)
    with pytest.raises(ValueError, match=f"timestep {len(steps)}.*'a'"):
        misuse(e)
    assert everything(e) == everything(play(*steps))


def test_only_slices_with_stride_1_index_an_episode():
    for index in (3, S(None, None, 2)):
        with pytest.raises(NotImplementedError):
            play(S1)[index]
