"""The whole transition table, with no process."""

import ast
import itertools

import pytest

from envloom.server.slots.transitions import Event, Shows, transition
from envloom.shared.memory.fields import Phase
from tests.support import ROOT

MODES = ("same_step", "next_step", "disabled")
# For each event, what follows from RUNNING or FRESH, ENDED, BROKEN, RETIRED and UNSTARTED: the
# phase, what the row shows, and a reset always (!) or under same_step (?). "-" cannot happen.
EXPECTED = """
STEPPED       RUNNING:STEP          -                  -                  -                  -
FINISHED      ENDED:LAST_STEP?      -                  -                  -                  -
FLAGGED       BROKEN:SPOILT_STEP?   -                  -                  -                  -
FAULTED       BROKEN:CUT?           BROKEN:NO_STEP!    BROKEN:NO_STEP!    RETIRED:RETIRED    -
LOST          BROKEN:CUT?           BROKEN:NO_STEP!    BROKEN:NO_STEP!    RETIRED:RETIRED    -
WAITED        -                     ENDED:NO_STEP!     BROKEN:NO_STEP!    RETIRED:RETIRED    -
RESET_ASKED   same:NO_STEP!         same:NO_STEP!      same:NO_STEP!      same:NO_STEP!      same:NO_STEP!
BEGUN         FRESH:UNCHANGED       FRESH:UNCHANGED    FRESH:UNCHANGED    FRESH:UNCHANGED    FRESH:UNCHANGED
RESET_FAILED  BROKEN:UNCHANGED!     BROKEN:UNCHANGED!  BROKEN:UNCHANGED!  BROKEN:UNCHANGED!  BROKEN:UNCHANGED!
GAVE_UP       BROKEN:UNCHANGED      BROKEN:UNCHANGED   BROKEN:UNCHANGED   BROKEN:UNCHANGED   BROKEN:UNCHANGED
"""  # noqa: E501
CELLS = {
    (phase, Event[name]): cells[max(phase - 1, 0)]
    for name, *cells in map(str.split, EXPECTED.strip().splitlines())
    for phase in Phase
}


@pytest.mark.parametrize("event", Event)
def test_every_transition(event):
    for phase, mode in itertools.product(Phase, MODES):
        cell = CELLS[phase, event]
        if cell == "-":
            with pytest.raises(KeyError):
                transition(phase, event, mode)
            continue
        after, shows = cell.rstrip("!?").split(":")
        resets = cell.endswith("!") or (cell.endswith("?") and mode == "same_step")
        expected = (phase if after == "same" else Phase[after], Shows[shows], resets)
        assert transition(phase, event, mode) == expected, (phase, mode)


def test_an_env_that_must_retire_shows_its_fault_and_is_not_reset():
    for ((phase, event), cell), mode in itertools.product(CELLS.items(), MODES):
        if cell != "-":
            shows = transition(phase, event, mode).shows
            shows = Shows.RETIRED if event is Event.RESET_ASKED else shows
            assert transition(phase, event, mode, retire=True) == (Phase.RETIRED, shows, False)


def test_one_module_can_write_a_phase():
    """Everything else has read-only views: of `Rows` in the server, and of a frame in a client."""
    sources = [x for top in ("server", "client", "shared") for x in (ROOT / top).rglob("*.py")]
    writers = {
        path.name
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Store)
        and "phase" in ast.unparse(node.value)
    }
    assert writers == {"episodes.py"}
