"""Layouts, mask formats, ``check_actions``, columns and reward components, through a real pool."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envloom
from envloom import Status, hash_bytes
from tests.support.comparing import assert_same, kill_worker
from tests.support.probes import Masked, Puppet

TAXI = "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3"
FORMATS = {"dense": ["masks"], "bits": ["mask_bits"], "ids": ["legal_ids", "legal_offsets"]}
DEBUG_FIELDS = [
    *("reward_components", "event_counts", "event_codes"),
    *("state_fingerprint", "events_fingerprint", "mask_fingerprint"),
]


def present(batch, names):
    return [name for name in names if getattr(batch, name) is not None]


def stored_mask(batch, row):
    if batch.legal_ids is not None:
        return batch.legal_ids[batch.legal_offsets[row] : batch.legal_offsets[row + 1]]
    return (batch.mask_bits if batch.masks is None else batch.masks)[row]


def mask_as(mask_format, flags):
    """The format as the manual defines it, in plain Python."""
    legal = [action for action, flag in enumerate(flags) if flag]
    if mask_format == "bits":
        number = sum(1 << action for action in legal)
        return np.array([number >> k & 2**64 - 1 for k in range(0, len(flags), 64)], np.uint64)
    return np.array(legal, np.uint16) if mask_format == "ids" else np.array(flags, bool)


@pytest.mark.parametrize(
    ("layout", "mask_format"), [("minimal", "dense"), ("minimal_i16", "bits"), ("debug", "ids")]
)
def test_taxi_matches_a_direct_loop_also_across_a_killed_worker(layout, mask_format):
    kwargs = {"max_episode_steps": 17}
    envs = [gymnasium.make(TAXI, **kwargs) for _ in range(3)]
    states = [env.reset(seed=5 + i) for i, env in enumerate(envs)]
    options = {"layout": layout, "mask_format": mask_format, "check_actions": True}
    with envloom.make(TAXI, 3, num_workers=2, seed=5, env_kwargs=kwargs, **options) as pool:
        batch = pool.reset()
        every_mask_field = [name for names in FORMATS.values() for name in names]
        assert present(batch, every_mask_field) == FORMATS[mask_format]
        assert present(batch, DEBUG_FIELDS) == DEBUG_FIELDS * (layout == "debug")
        assert batch.obs.dtype == (np.int16 if layout == "minimal_i16" else np.int64)
        for step in range(60):
            for i, (obs, info) in enumerate(states):
                assert batch.obs[i] == obs
                assert_same(stored_mask(batch, i), mask_as(mask_format, info["action_mask"]))
            if step == 25:
                kill_worker(pool, 0)
            actions = envloom.sample_legal(batch, rng=step)
            batch = pool.step(actions)
            assert batch.valid.all()
            for i, env in enumerate(envs):
                obs, *outcome, info = env.step(actions[i])
                assert [batch.rewards[i], batch.terminated[i], batch.truncated[i]] == outcome
                states[i] = obs, info
                if any(outcome[1:]):
                    assert batch.final_obs[i] == obs
                    assert_same(batch.final_masks[i], info["action_mask"].astype(bool))
                    states[i] = env.reset()
        assert pool.stats()["restarts"] == 1


@pytest.mark.parametrize("mask_format", FORMATS)
def test_wide_masks_have_a_part_per_branch_and_their_fingerprints_hash_the_format(mask_format):
    rng = np.random.default_rng(0)
    masks = [[rng.random(70) < 0.5, rng.random(61) < 0.5], [np.zeros(70, bool), np.ones(61, bool)]]
    kwargs = [{"action_space": spaces.MultiDiscrete([70, 61]), "mask": mask} for mask in masks]
    options = {"mask_format": mask_format, "fingerprint_every": 1, "env_kwargs": kwargs}
    with envloom.make(Masked, 2, num_workers=1, **options) as pool:
        pool.reset()
        batch = pool.step([[0, 0], [0, 0]])
        for row, mask in enumerate(masks):
            expected = mask_as(mask_format, np.concatenate(mask))
            assert_same(stored_mask(batch, row), expected)
            assert_same(stored_mask(batch.copy(), row), expected)
            assert batch.mask_fingerprint[row] == hash_bytes(expected.tobytes())


def test_minimal_nomask_drops_masks_and_has_another_spec_hash():
    with envloom.make(TAXI, 1, layout="minimal_nomask") as bare, envloom.make(TAXI, 1) as pool:
        assert present(bare.reset(), ["masks", "final_masks", "mask_bits", "legal_ids"]) == []
        assert bare.spec_hash != pool.spec_hash


def test_masks_appear_once_an_env_gives_one_and_the_other_rows_allow_everything():
    with envloom.make(Puppet, 2, num_workers=2) as pool:
        assert pool.reset().masks is None
        pool.set_attr("info", {"action_mask": [0, 1]}, env_ids=[1])
        assert pool.step([0, 0]).masks.tolist() == [[True, True], [False, True]]
        pool.set_attr("info", {"action_mask": [0, 1, 1]}, env_ids=[1])
        assert pool.step([0, 1]).engine_status.tolist() == [Status.OK, Status.BAD_OUTPUT]
        assert "expected a mask of 2 actions but received 3" in pool.panics()[0].message


@pytest.mark.parametrize("layout", ["minimal", "minimal_nomask"])
def test_check_actions_keeps_an_illegal_action_from_the_env(layout):
    kwargs = {"action_space": spaces.Discrete(3, start=-1), "mask": [True, False, True]}
    with envloom.make(Masked, 4, env_kwargs=kwargs, check_actions=True, layout=layout) as pool:
        pool.reset()
        batch = pool.step([-1, 0, 1, 2])
        assert batch.engine_status.tolist() == [Status.OK, Status.ACTION_ERROR] * 2
        assert batch.valid.tolist() == (~batch.truncated).tolist() == [True, False] * 2
        assert pool.get_attr("actions") == [[-1], [], [1], []]
        assert pool.step([1] * 4).valid.all()


def test_minimal_i16_clamps_and_counts_each_overflow_once():
    space = spaces.Dict(wide=spaces.Box(-9, 9, (3,), np.int32), flag=spaces.Box(0, 1, (), bool))
    wide = np.array([70_000, -70_000, -5], np.int32)
    with envloom.make(
        Puppet, 2, env_kwargs={"observation_space": space}, layout="minimal_i16"
    ) as pool:
        pool.reset()
        pool.set_attr("obs", {"wide": wide, "flag": True})
        pool.set_attr("ends", True, env_ids=[1])
        batch = pool.step([0, 0])
        clamped = np.array([32_767, -32_768, -5], np.int16)
        assert_same((batch.obs["wide"][0], batch.final_obs["wide"][1]), (clamped, clamped))
        assert batch.obs["flag"].dtype == bool
        assert pool.obs_fingerprints()[0] == hash_bytes(
            b"".join({"flag": b"\1", "wide": wide.tobytes()}[key] for key in space)
        )
        assert pool.stats()["i16_overflows"] == 4
        pool.reset(env_ids=[])
        assert pool.stats()["i16_overflows"] == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "minimal_i16"}, "expected integer observations but received float32"),
        (
            {"mask_format": "ids", "env_kwargs": {"action_space": spaces.Discrete(65_537)}},
            "expected at most 65,536 actions but received 65,537",
        ),
    ],
)
def test_a_format_that_cannot_hold_the_space_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        envloom.make(Puppet, 1, **options)


@pytest.fixture(scope="module")
def module_debug():
    columns = {"lives": np.uint8, "is_valid": bool, "where": "(2,)float32"}
    with envloom.make(Puppet, 2, layout="debug", columns=columns, infos=False) as pool:
        yield pool


@pytest.fixture
def debug(module_debug):
    module_debug.set_attr("info", {})
    module_debug.set_attr("ends", False)
    module_debug.reset()
    return module_debug


def test_columns_come_from_the_step_and_not_from_the_reset_after_it(debug):
    debug.set_attr("reset_info", {"lives": 9})
    debug.set_attr("info", {"lives": 3, "is_valid": True, "where": (0.5, 2)}, env_ids=[0])
    debug.set_attr("ends", True)
    expected = {
        "lives": np.array([3, 0], np.uint8),
        "is_valid": np.array([True, False]),
        "where": np.array([[0.5, 2], [0, 0]], np.float32),
    }
    assert_same(debug.step([0, 0]).columns, expected)
    expected["lives"][1] = 9
    assert_same(debug.reset(env_ids=[1]).columns, expected)


def test_reward_components_are_as_wide_as_the_most_that_an_env_gave(debug):
    debug.set_attr("info", {"reward_components": {"speed": 1, "fuel": -0.5, "win": 2}}, [0])
    debug.set_attr("info", {"reward_components": np.array([0.25])}, [1])
    expected = np.array([[1, -0.5, 2], [0.25, 0, 0]], np.float32)
    assert_same(debug.step([0, 0]).reward_components, expected)


def test_an_env_may_name_its_seat_and_its_decisions(debug):
    debug.set_attr("info", {"actor": 1, "decision_kind": 4, "decision_id": 77}, [0])
    debug.set_attr("info", {"actor": "Buster Keaton"}, [1])
    debug.step([0, 0])
    batch = debug.step([0, 0])
    assert batch.actor.tolist() == batch.last_actor.tolist() == [1, 0]
    assert (batch.decision_kind.tolist(), batch.decision_id.tolist()) == ([4, -1], [77, 2])


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"lives": 300}, "info['lives']: expected values that uint8 can hold but received 300"),
        ({"where": 1.0}, "info['where']: expected shape (2,) but received ()"),
        ({"reward_components": [1.0] * 33}, "expected at most 32 but received 33"),
        ({"reward_components": [np.nan]}, "expected finite numbers"),
        ({"actor": 200}, "info['actor']: expected -1 to 127 but received 200"),
    ],
)
def test_an_info_that_its_field_cannot_hold_is_bad_output(debug, info, message):
    debug.set_attr("info", info, env_ids=[1])
    assert debug.step([0, 0]).engine_status.tolist() == [Status.OK, Status.BAD_OUTPUT]
    assert message in debug.panics()[-1].message


class TwoJobs(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, masks):
        self.masks = masks

    def reset(self, *, seed=None, options=None):
        self.job = 0
        return 0, {}

    def step(self, action):
        self.job += 1
        return self.job, 1.0, self.job == 2, False, {}

    def action_masks(self):
        return self.masks[self.job]


@pytest.mark.parametrize(
    ("last", "shown"), [([], [1, 1, 1]), ([[]], [1, 1, 1]), ([[0, 0, 1]], [0, 0, 1])]
)
def test_an_env_need_have_no_mask_after_its_episodes_end(last, shown):
    kwargs = {"masks": [[1, 0, 0], [0, 1, 0], *last]}
    with envloom.make(TwoJobs, 1, env_kwargs=kwargs, start_method="inline") as pool:
        pool.reset(), pool.step([0])
        batch = pool.step([1])
        assert batch.valid[0] and batch.terminated[0] and batch.final_masks.tolist() == [shown]
