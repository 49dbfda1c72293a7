"""The account of faults: each needs one panic, and each panic needs a cause."""

import signal
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from envloom.server.envs.faulty import FAULTS
from envloom.shared.faults.panic import NO_ENV, Panic
from envloom.shared.faults.status import DEATHS, Status

Place = tuple[int, int, int]  # an episode's index and seed, and a decision

_PLANTED = {name: (x.in_step, x.in_reset) for name, x in FAULTS.items()}
_PLANTED["illegal_action"] = Status.ACTION_ERROR, Status.ACTION_ERROR
_OUTSIDE: dict[int | None, str] = {signal.SIGKILL: "kill", signal.SIGSTOP: "stop"}


class Discrepancy(Exception):
    """The pool broke a promise. The message says which."""


class Ledger:
    def __init__(self) -> None:
        self.faults: Counter[tuple[str, str]] = Counter()  # by kind and stage
        self.deaths = 0
        self.planted: defaultdict[tuple[str, str], list[Panic]] = defaultdict(list)  # with reports
        self.unshown: defaultdict[int, deque[Panic]] = defaultdict(deque)  # by env
        self._fingerprints: set[int] = set()

    def hear(self, panics: Iterable[Panic]) -> None:
        """Take new panics, before the rows that show them."""
        for panic in panics:
            # A call may end an env that has not moved since its last fault. The twins count those.
            if panic.fingerprint in self._fingerprints and panic.stage != "call":
                raise Discrepancy(f"a fault was reported twice: {panic}")
            self._fingerprints.add(panic.fingerprint)
            self.deaths += panic.code in DEATHS
            if panic.env_id != NO_ENV:
                self.unshown[panic.env_id].append(panic)
            elif cause := _OUTSIDE.get(panic.signal):
                self.faults[cause, panic.stage] += 1
            elif panic.code == Status.TIMEOUT:
                self.faults["starved", panic.stage] += 1
            else:
                raise Discrepancy(f"a worker died with no cause: {panic}\n{panic.traceback}")

    def outcome(self, env: int, stage: str, place: Place, due: str | None) -> Status:
        """The status of a call into an env, in which the fault ``due`` was planted."""
        panic = queue[0] if (queue := self.unshown[env]) else None
        if panic is None or (stage, *place) != (
            panic.stage, panic.episode_index, panic.episode_seed, panic.decision_id
        ):  # fmt: skip
            if due:
                raise Discrepancy(
                    f"env {env}, episode {place[0]}, decision {place[2]}: the fault {due!r} in "
                    f"{stage} was not reported" + (f", but this was: {panic}" if panic else "")
                )
            return Status.OK
        queue.popleft()
        kind, in_reset = _OUTSIDE.get(panic.signal), stage == "reset"
        planted = due and _PLANTED[due][in_reset]
        if kind:
            killed = Status.RESET_PANIC if in_reset else Status.CRASH
            expected = killed if kind == "kill" else Status.TIMEOUT
        elif panic.code == Status.TIMEOUT != planted:
            # The timeout is short, and a busy machine can keep a worker waiting for that long.
            kind, expected = "starved", Status.TIMEOUT
        elif due and planted:
            kind, expected = due, planted
            if panic.report_path and stage != "call":
                self.planted[kind, stage].append(panic)
        else:
            raise Discrepancy(f"a fault was reported that did not happen: {panic}")
        if panic.code != expected:
            raise Discrepancy(f"expected {expected.name} for {kind!r} but received {panic}")
        self.faults[kind, stage] += 1
        return expected

    def take_all(self, env: int, due: str | None) -> list[Status]:
        """The same for all of an env's panics, wherever they were. ``due`` is for its step."""
        codes, queue = [], self.unshown[env]
        while queue:
            panic = queue[0]
            place = panic.episode_index, panic.episode_seed, panic.decision_id
            codes.append(
                self.outcome(env, panic.stage, place, due if panic.stage == "step" else None)
            )
        return codes

    def excuse_loads(self) -> bool:
        """Takes the panics of envs that were struck as they took states. Says if there were any.

        Such an env has begun a new episode, whose resets may have failed as any others do.
        """
        struck = [
            queue
            for queue in self.unshown.values()
            if queue and queue[0].stage == "reset"
            if queue[0].signal in _OUTSIDE or queue[0].code == Status.TIMEOUT
        ]
        for queue in struck:
            self.faults[_OUTSIDE.get(queue[0].signal, "starved"), "reset"] += 1
            queue.clear()
        return bool(struck)

    def go_back(self) -> None:
        """Envs have been given states, so faults may come where there have been some."""
        self._fingerprints.clear()

    def refuse_unshown(self, env: int) -> None:
        if queue := self.unshown[env]:
            raise Discrepancy(f"a fault was reported that no row shows: {queue[0]}")

    def count(self, *kinds: str) -> int:
        return sum(n for (kind, _), n in self.faults.items() if kind in kinds)
