"""What each row, each call's result and each panic must be.

Every env has an unarmed twin here, which gets the same seeds, actions and calls and says which
fault was due. Only where an outside signal landed is taken from the pool's word, and then the row
must show it.
"""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any, cast

import numpy as np

from envloom.client.batch import Batch
from envloom.shared.options import Options
from envloom.stress.ledger import Discrepancy, Ledger
from envloom.stress.twins import Request, Row, TalliedTwin, Twin

_NUMBERS = (
    "rewards", "terminated", "truncated", "valid", "engine_status", "decision_id", "episode_index",
    "episode_seed", "episode_return", "episode_length", "env_id", "actor", "last_actor",
    "decision_kind", "seat_rewards", "agent_id", "needs_action",
)  # fmt: skip
_ARRAYS = ("obs", "final_obs", "masks")
_OF_STATE = ("env_id", "obs", "episode_index", "episode_seed", "decision_id", "actor")


def rows_of(batch: Batch) -> list[Row]:
    """The batch as one dict per row."""
    fields = {name: x.tolist() for name in _NUMBERS if (x := getattr(batch, name)) is not None}
    fields |= {name: x.copy() for name in _ARRAYS if (x := getattr(batch, name)) is not None}
    for name in ("infos", "final_infos"):
        if (infos := getattr(batch, name)) is not None:
            fields[name] = [
                {k: x for k, x in each.items() if k != "seat_rewards"} for each in infos
            ]
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


class Oracle:
    """Raises Discrepancy at the first wrong row or panic: after it, a twin is out of step."""

    def __init__(self, options: Options, kind: type[Twin], shards: Iterable[range]) -> None:
        self.ledger = Ledger()
        groups = shards if kind.batched else (range(x, x + 1) for x in range(options.num_envs))
        twins = [kind(envs, options, self.ledger) for envs in groups]
        self._twin_of = {env: twin for twin in twins for env in twin.envs}
        self._sent: dict[Twin, list[int]] = {}

    def after_reset(self, rows: Sequence[Row], env_ids: Iterable[int]) -> None:
        """Check the rows that came from resetting ``env_ids``."""
        waiting = set(env_ids)
        for twin, own in self._by_twin(rows):
            self._compare(twin, own, twin.reset(waiting, own))
            waiting.difference_update(twin.envs)
        if waiting:
            raise Discrepancy(f"a reset returned no row for envs {sorted(waiting)}")

    def choose(self, env_ids: Iterable[int], random: np.random.Generator) -> list[int]:
        """Random actions for these envs' rows, which are then to be sent."""
        actions = []
        for twin in self._twins(env_ids):
            if twin in self._sent:
                raise Discrepancy(f"env {twin.envs[0]} returned no row for its last action")
            self._sent[twin] = twin.choose([random.random() for _ in range(_size(twin))])
            actions += self._sent[twin]
        return actions

    def subset(self, random: np.random.Generator) -> list[int]:
        """Some envs that can step without the others."""
        twins = self._twins(self._twin_of)
        return [env for twin in twins if random.random() < 0.6 for env in twin.envs]

    def after_step(self, rows: Sequence[Row], held: Container[int] = ()) -> None:
        """Check the rows that came from a step, which the ``held`` envs sat out."""
        for twin, own in self._by_twin(rows):
            if twin.envs[0] in held:
                self._compare(twin, own, twin.reset((), own))
            elif twin not in self._sent:
                raise Discrepancy(f"env {twin.envs[0]} returned a row twice")
            else:
                self._compare(twin, own, twin.step(self._sent.pop(twin), own))

    def after_rollout(self, steps: Iterable[tuple[list[int], list[Row]]]) -> None:
        """Check each step's rows, in the fields that they have."""
        for actions, rows in steps:
            remaining = iter(actions)
            for twin, own in self._by_twin(rows):
                due = twin.step(list(itertools.islice(remaining, len(own))), own)
                known = [{k: x[k] for k in x if k in y} for x, y in zip(due, own, strict=True)]
                self._compare_rows(own, known)
        for env in self._twin_of:
            self.ledger.refuse_unshown(env)

    def after_call(self, request: Request, env_ids: Iterable[int], received: Any) -> None:
        """``received`` is what the pool returned, or the exception that it raised."""
        twins = cast(list[TalliedTwin], self._twins(env_ids))
        results = [x for twin in twins for x in [twin.call(request)] * len(twin.envs)]
        if any(twin.pending for twin in twins):
            expected, same = "an error", isinstance(received, Exception)
        else:
            expected = None if request.how == "set_attr" else results  # type: ignore[assignment]
            same = received == expected
        if not same:
            raise Discrepancy(
                f"envs {list(env_ids)}, {request.how}({request.name!r}): expected {expected} but "
                f"received {received!r:.400}"
            )

    def copies(self, env_ids: Iterable[int]) -> list[Twin]:
        """What these envs' states must hold."""
        return [twin.copy_for(twin.envs) for twin in self._twins(env_ids)]

    def after_load(self, rows: Sequence[Row], saved: list[Twin], env_ids: Iterable[int]) -> None:
        """Check the rows that came from giving ``env_ids`` the states of those copies."""
        for old, source in zip(self._twins(env_ids), saved, strict=True):
            self._twin_of.update(dict.fromkeys(old.envs, source.copy_for(old.envs)))
        for twin, own in self._by_twin(rows):
            self._compare(
                twin, own, [{k: x[k] for k in _OF_STATE if k in x} for x in twin.expected()]
            )
            for book, row in zip(twin.books, own[:: twin.agents], strict=True):
                book.row["engine_status"] = row["engine_status"]

    def ended(self, env_ids: Iterable[int]) -> list[int]:
        """Those that have no episode to step."""
        return [x.env_id for twin in self._twins(env_ids) for x in twin.books if x.ended]

    def finish(self, *, deaths: range, signals: int) -> None:
        """With nothing in flight, check the totals against counts that were taken elsewhere."""
        ledger = self.ledger
        for twin in self._sent:
            raise Discrepancy(f"env {twin.envs[0]} returned no row for its last action")
        for env in self._twin_of:
            ledger.refuse_unshown(env)
        if not deaths.start <= ledger.deaths < deaths.stop + ledger.count("starved"):
            raise Discrepancy(
                f"{deaths[0]:,} to {deaths[-1]:,} workers died but {ledger.deaths:,} deaths were "
                "reported"
            )
        if (outside := ledger.count("kill", "stop")) > signals:
            raise Discrepancy(f"{signals:,} signals were sent but {outside:,} were reported")

    def _twins(self, env_ids: Iterable[int]) -> list[Twin]:
        return list(dict.fromkeys(self._twin_of[env] for env in env_ids))

    def _by_twin(self, rows: Sequence[Row]) -> Iterable[tuple[Twin, list[Row]]]:
        for twin, group in itertools.groupby(rows, lambda row: self._twin_of[row["env_id"]]):
            if len(own := list(group)) != _size(twin):
                raise Discrepancy(f"env {twin.envs[0]} returned {len(own)} rows")
            yield twin, own

    def _compare(self, twin: Twin, rows: list[Row], due: list[Row]) -> None:
        self._compare_rows(rows, due)
        for env in twin.envs:
            self.ledger.refuse_unshown(env)

    def _compare_rows(self, rows: list[Row], due: list[Row]) -> None:
        for row, expected in zip(rows, due, strict=True):
            for name, value in expected.items():
                given = row[name]
                if given.tobytes() != value.tobytes() if name in _ARRAYS else given != value:
                    raise Discrepancy(
                        f"env {expected['env_id']}, episode {expected['episode_index']}, {name}: "
                        f"expected {value!s:.120} but received {given!s:.120} "
                        f"(status {row['engine_status']})"
                    )


def _size(twin: Twin) -> int:
    return len(twin.envs) * twin.agents
