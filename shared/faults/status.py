"""Status codes: what happened to a row in the last step."""

from enum import IntEnum


class Status(IntEnum):
    """The values of ``batch.engine_status`` and ``Panic.code``. 0 to 7 match weiss-sim's."""

    OK = 0
    STACK_AUTO_RESOLVE_CAP = 1
    TRIGGER_QUIESCENCE_CAP = 2
    PANIC = 3
    ACTION_ERROR = 4
    INVARIANT_VIOLATION = 5
    RESET_ERROR = 6
    RESET_PANIC = 7
    CRASH = 16
    TIMEOUT = 17
    BAD_OUTPUT = 18
    COLLATERAL = 19
    RETIRED = 20
    OUT_OF_MEMORY = 21


# The faults that end a worker.
DEATHS = (Status.CRASH, Status.RESET_PANIC, Status.TIMEOUT, Status.OUT_OF_MEMORY)
FAULT_KEY = "envloom_fault"  # of the info that tells of a fault
