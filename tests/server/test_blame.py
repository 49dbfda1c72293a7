"""Who is to blame for a death, at every point of a worker's life, with no process."""

import itertools

import pytest

from envloom.server.coordinator.blame import CLEAN_STEPS, Blame, Streaks, blame
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import AGAIN, WHOLE_SHARD, Stage

INDICES = (0, 3, WHOLE_SHARD)
MARKERS = [stage.mark(index) for stage in Stage for index in INDICES]
# With a command in flight: the status for a death and for a hang, and whether a row shows it.
POINTS = {
    Stage.STEP: (Status.CRASH, Status.TIMEOUT, True),
    Stage.RESET: (Status.RESET_PANIC, Status.TIMEOUT, True),
    Stage.CALL: (Status.CRASH, Status.TIMEOUT, True),
    Stage.BUILD: (Status.CRASH, Status.TIMEOUT, False),
    Stage.RESTORE: (Status.CRASH, Status.TIMEOUT, False),
    Stage.CLOSE: (Status.CRASH, Status.TIMEOUT, False),
    Stage.CAPTURE: (Status.CRASH, Status.TIMEOUT, False),
    Stage.IMPORT: (Status.CRASH, Status.TIMEOUT, False),
    Stage.POLICY: (Status.CRASH, Status.TIMEOUT, False),
    Stage.IDLE: (Status.CRASH, Status.TIMEOUT, False),
}


@pytest.mark.parametrize("stage", Stage)
def test_a_death_or_hang_with_a_command_in_flight(stage):
    died, hung, shown = POINTS[stage]
    for index in INDICES:
        marker, row = stage.mark(index), index if shown else None
        assert blame(marker, in_flight=True, hung_at=None) == Blame(died, stage, row)
        assert blame(marker, in_flight=True, hung_at=marker) == Blame(hung, stage, row)


def test_a_marker_left_from_a_published_command_blames_no_env():
    for marker in MARKERS:
        for hung_at in (None, marker):
            assert blame(marker, in_flight=False, hung_at=hung_at).env is None


def test_a_worker_that_moved_on_before_the_signal_came_blames_no_env():
    for hung_at, marker in itertools.permutations(MARKERS, 2):
        for in_flight in (False, True):
            fault = blame(marker, in_flight=in_flight, hung_at=hung_at)
            assert fault == Blame(Status.TIMEOUT, Stage.IDLE, None)


def test_an_env_that_the_worker_came_back_to_is_blamed_as_any_other():
    assert blame(Stage.STEP.mark(3 | AGAIN), in_flight=True, hung_at=None).env == 3


@pytest.mark.parametrize(
    ("faults", "streaks"),
    [
        ([(0, 0), (1, 0), (2, 5)], [1, 2, 3]),
        ([(0, 0), (1, 0), (3, 0), (4, 0)], [1, 2, 1, 2]),  # episode 2 was clean
        ([(0, 0), (1, CLEAN_STEPS - 1), (2, CLEAN_STEPS), (3, 0)], [1, 2, 1, 2]),
        ([(9, 0), (10, 0)], [1, 2]),
    ],
)
def test_a_streak_ends_with_a_clean_episode_or_enough_clean_steps(faults, streaks):
    counter = Streaks()
    for (episode, clean_steps), streak in zip(faults, streaks, strict=True):
        for env in (0, 1):  # each has its own
            assert counter.count(env, episode, clean_steps) == streak
