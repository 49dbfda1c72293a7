"""Episodes in which nothing goes wrong. Every call of `run` is compared with the reference loop."""

import pytest

import envloom
from tests.conformance.table import SETUPS, cases


@cases("game", "plain", scripted=False)
def test_rows_and_stats_through_several_episodes(pools, case):
    with pools.lockstep(case) as run:
        run.play(40)
        assert min(env.index for env in run.envs) >= 3


@cases("game", scripted=False)
def test_a_reset_with_a_seed_starts_over_and_one_without_goes_on(pools, case):
    with pools.lockstep(case) as run:
        seeds = []
        for seed in 70, None, 70, 90:
            run.reset(seed)
            run.play(10)
            seeds.append([env.seed for env in run.envs])
        assert seeds[0] == seeds[2] != seeds[3]


@cases("game")
def test_a_list_gives_each_env_its_own_seed_or_none(pools, case):
    with pools.lockstep(case) as run:
        for seeds, env_ids in ([9, 4, 4, 30], None), ([None, 8, 2, None], None), ([5, 6], [3, 0]):
            run.reset(seeds, env_ids)
            run.play(4)


@cases("game")
def test_options_go_to_one_reset_and_not_to_autoresets(pools, case):
    with pools.lockstep(case) as run:
        for env_ids in None, [1, 2]:
            run.reset(env_ids=env_ids, options={"level": 3})
            run.step("win")
            run.begin_ended()


@cases("strict", where=lambda case: "seeding" in case.options)
def test_under_episode_seeding_each_episode_begins_from_the_seed_that_it_shows(pools, case):
    with pools.lockstep(case) as run:
        run.play(30)
        assert len(run.seeds) > 3 * case.num_envs


@cases("strict", where=lambda case: case.kind.refuses)
def test_an_option_that_the_kind_cannot_honour_is_refused_by_name(pools, case):
    values = SETUPS["game"] | SETUPS["strict"]
    for name in case.kind.refuses:
        with pytest.raises((ValueError, envloom.EnvloomError), match=name):
            pools.make(case, **{name: values[name]}).close()


@cases("game", "plain", scripted=False)
def test_a_partial_reset_holds_the_other_rows(pools, case):
    with pools.lockstep(case) as run:
        run.play(2)
        run.reset(env_ids=[1])
        run.play_until(lambda: run.envs[0].row["terminated"] or run.envs[0].row["truncated"])
        run.reset(env_ids=[3, 1])
        run.reset(env_ids=[2])
        run.play(3)
        run.reset(seed=50, env_ids=[1, 2])
        run.play(10)


@cases("game", scripted=False, where=lambda case: case.mode == "disabled")
def test_a_step_after_an_end_is_refused_and_changes_nothing(pools, case):
    with pools.lockstep(case) as run:
        run.play_until(lambda: run.ended)
        for env in run.ended:
            with pytest.raises(envloom.EnvloomError, match="ended"):
                run.send([0] * case.num_envs)
            run.reset(env_ids=[env])
        run.play(5)


EXTRAS = {
    "masks": ("masks", "final_masks"),
    "actors": ("actor", "last_actor", "final_actor"),
    **{
        name: (name,)
        for name in ("decision_kind", "columns", "seat_rewards", "reward_components", "events")
    },
}


def extras(*setups, names=EXTRAS, scripted=True):
    """Run a test for each extra that a kind has."""
    return pytest.mark.parametrize(
        ("case", "fields"),
        [
            pytest.param(*param.values, EXTRAS[name], id=f"{param.id}-{name}", marks=param.marks)
            for param in cases(*setups, scripted=scripted).args[1]
            for name in names
            if EXTRAS[name][0] not in param.values[0].kind.lacks
        ],
    )


def come_and_go(run):
    for name in "play", "offer", "mute", "mute", "mute", "offer", "play", "play", "play":
        run.step(name)
    run.step("mute", e1="offer")
    run.step("mute", e0="win", e3="time_up")
    run.begin_ended()
    run.step("offer")
    run.reset(env_ids=[1, 2])
    run.step("offer")
    run.reset()
    run.step("mute")


@extras("game")
def test_an_extra_lasts_for_the_step_that_gave_it(pools, case, fields):
    with pools.lockstep(case, fields) as run:
        come_and_go(run)


@extras("plain", names=("masks", "actors", "decision_kind"))
def test_an_extra_is_noticed_in_an_env_that_began_with_none(pools, case, fields):
    with pools.lockstep(case, fields) as run:
        come_and_go(run)


@extras("game", scripted=False)
def test_extras_through_several_episodes(pools, case, fields):
    with pools.lockstep(case, fields) as run:
        run.play(20)


@extras("game")
def test_extras_on_a_faults_row_and_after_it(pools, case, fields):
    with pools.lockstep(case, fields) as run:
        for fault in "exception", "bad_output":
            run.step("offer")
            run.step("offer", e1=fault)
            run.begin_ended()
            run.step()


@cases("game")
def test_reward_components_may_be_a_dict(pools, case):
    with pools.lockstep(case, ("engine_status", "reward_components")) as run:
        run.step("itemise")
        run.step(e1="itemise")


@cases("game", where=lambda case: "infos" not in case.kind.lacks)
def test_a_dict_in_an_info_reaches_only_the_env_that_gave_it(pools, case):
    with pools.lockstep(case) as run:
        run.step(e1="offer", e2="mute")
        assert ["nested" in run.shown("infos", env) for env in range(4)] == [0, 1, 0, 0]
        run.step(e0="win", e1="time_up")
