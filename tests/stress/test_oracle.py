"""The oracle can fail: one real run is recorded, then spoilt in every way that it must notice."""

import copy
import dataclasses
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.server.envs.faulty import single
from envloom.shared.faults.panic import NO_ENV
from envloom.shared.options import Options
from envloom.stress.ledger import Discrepancy, Ledger
from envloom.stress.oracle import Oracle, rows_of
from envloom.stress.twins import Request, SingleTwin

OPTIONS = {"num_envs": 4, "num_workers": 2, "seed": 4, "fault_budget": None, "step_timeout": 1.0,
           "reset_timeout": 1.0}  # fmt: skip


@dataclasses.dataclass(eq=False)
class Turn:
    draws: list | None  # from which the actions follow; None for the reset
    panics: list
    rows: list


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    random = np.random.default_rng(0)
    with envloom.make(single, report_dir=tmp_path_factory.mktemp("run"), **OPTIONS) as pool:
        rows = rows_of(pool.reset())
        turns = [Turn(None, pool.panics(), rows)]
        for _ in range(120):
            draws = random.random(4).tolist()
            rows = rows_of(pool.step([int(x * 5) for x in draws]))
            turns.append(Turn(draws, pool.panics()[sum(len(x.panics) for x in turns) :], rows))
        return turns, pool.stats()["restarts"]


def check(turns, deaths):
    oracle = Oracle(Options(**OPTIONS), SingleTwin, [])
    for turn in turns:
        oracle.ledger.hear(turn.panics)
        if turn.draws is None:
            oracle.after_reset(turn.rows, range(4))
        else:
            oracle.choose(range(4), SimpleNamespace(random=iter(turn.draws).__next__))
            oracle.after_step(turn.rows)
    oracle.finish(deaths=range(deaths, deaths + 1), signals=0)
    return oracle


def find(turns, wanted):
    """The first turn after a step, and its row, that is as wanted."""
    return next((turn, row) for turn in turns[2:] for row in turn.rows if wanted(row))


def faulted(row):
    return not row["valid"]


def ended(row):
    return row["valid"] and row["terminated"]


def plain(row):
    return row["valid"] and not (row["terminated"] or row["truncated"] or row["engine_status"])


def test_a_true_recording_passes(recording):
    turns, deaths = recording
    oracle = check(turns, deaths)
    assert oracle.ledger.faults.total() == sum(len(turn.panics) for turn in turns) > 10
    assert deaths > 0


@pytest.mark.parametrize("wanted", [plain, ended, faulted])
def test_any_wrong_field_is_noticed(recording, wanted):
    fields = set(find(recording[0], wanted)[1]) - {"env_id", "actor", "last_actor", "decision_kind"}
    for name in fields - ({"final_obs", "final_infos"} if wanted is plain else set()):
        turns = copy.deepcopy(recording[0])
        _, row = find(turns, wanted)
        value = row[name]
        if isinstance(value, dict):
            row[name] = {"state": 0}
        else:
            row[name] = not value if isinstance(value, bool) else value + 1
        with pytest.raises(Discrepancy, match=f", {name}: expected"):
            check(turns, recording[1])


def torn_row(turns):
    turn, row = find(turns, plain)
    row["obs"][-16:] = turns[turns.index(turn) - 2].rows[row["env_id"]]["obs"][-16:]


def swapped_rows(turns):
    first, second = turns[1].rows[:2]
    first["env_id"], second["env_id"] = second["env_id"], first["env_id"]


def missing_row(turns):
    turn, row = find(turns, plain)
    del turn.rows[row["env_id"]]


def doubled_row(turns):
    turns[5].rows.append(turns[5].rows[0])


def wrong_action(turns):
    turn, row = find(turns, plain)
    turn.draws[row["env_id"]] = (turn.draws[row["env_id"]] + 0.2) % 1


def lost_episode(turns):
    find(turns, plain)[1].update(engine_status=Status.COLLATERAL, truncated=True, valid=False)


def missing_panic(turns):
    find(turns, faulted)[0].panics.clear()


def doubled_panic(turns):
    panics = find(turns, faulted)[0].panics
    panics.append(panics[0])


def wrong_code(turns):
    panics = find(turns, faulted)[0].panics
    panics[0] = dataclasses.replace(panics[0], code=Status.ACTION_ERROR)


def _invent(turns, **fields):
    model = find(turns, faulted)[0].panics[0]
    turns[-1].panics.append(dataclasses.replace(model, **fields))


def unshown_panic(turns):
    _invent(turns, episode_index=10_000)


def causeless_death(turns):
    _invent(turns, env_id=NO_ENV, code=Status.CRASH, signal=signal.SIGSEGV)


def invented_death(turns):
    _invent(turns, env_id=NO_ENV, code=Status.CRASH, signal=signal.SIGKILL)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (torn_row, "obs: expected"),
        (swapped_rows, "expected"),
        (missing_row, "returned no row"),
        (doubled_row, "returned a row twice"),
        (wrong_action, "expected|not reported"),
        (lost_episode, "truncated: expected"),
        (missing_panic, "was not reported"),
        (doubled_panic, "reported twice"),
        (wrong_code, "but received ACTION_ERROR"),
        (unshown_panic, "no row shows"),
        (causeless_death, "died with no cause"),
        (invented_death, "deaths were reported"),
    ],
)
def test_a_spoilt_run_is_noticed(recording, spoil, words):
    turns = copy.deepcopy(recording[0])
    spoil(turns)
    with pytest.raises(Discrepancy, match=words):
        check(turns, recording[1])


def test_a_death_that_was_not_reported_or_a_kill_that_was_not_sent_is_noticed(recording):
    turns, deaths = copy.deepcopy(recording)
    with pytest.raises(Discrepancy, match="deaths were reported"):
        check(turns, deaths + 1)
    invented_death(turns)
    with pytest.raises(Discrepancy, match="0 signals were sent"):
        check(turns, deaths + 1)


@pytest.mark.parametrize(("number", "excused"), [(signal.SIGKILL, True), (signal.SIGSEGV, False)])
def test_only_a_signal_from_outside_excuses_a_failed_load(recording, number, excused):
    panic, ledger = next(x for turn in recording[0] for x in turn.panics), Ledger()
    changes = {"stage": "reset", "code": Status.RESET_PANIC, "signal": number}
    ledger.hear([dataclasses.replace(panic, **changes)])
    assert (ledger.excuse_loads(), ledger.count("kill")) == (excused, excused)
    assert bool(ledger.unshown[panic.env_id]) != excused


def test_a_wrong_result_of_a_call_is_noticed(recording):
    oracle = check(*recording)
    oracle.after_call(Request("call", "raise_level", (2,)), [0, 1], [2, 2])
    with pytest.raises(Discrepancy, match=r"expected \[5, 5\] but received \[5, 3\]"):
        oracle.after_call(Request("call", "raise_level", (3,)), [0, 1], [5, 3])
    with pytest.raises(Discrepancy, match="'exit' in call was not reported"):
        oracle.after_call(Request("call", "end_process"), [2], [None])
