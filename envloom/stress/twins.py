"""Envs as the documentation says that a pool treats them, worked out on envs that never fault."""

import abc
import copy
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from envloom.server.envs import faulty
from envloom.shared.faults.status import DEATHS, Status
from envloom.shared.fingerprints import episode_seed, seed_after_a_fault
from envloom.shared.options import Options
from envloom.stress.ledger import Ledger, Place

Row = dict[str, Any]

MAX_RESETS = 16  # that fail in one command, after which the env is left for the next
NO_STEP: Row = {
    "rewards": 0.0, "terminated": False, "truncated": False, "valid": False,
    "engine_status": Status.OK, "episode_return": 0.0, "episode_length": 0,
}  # fmt: skip


class Request(NamedTuple):
    """Something that the learner does between two steps: ``getattr(pool, how)(name, *args)``."""

    how: str
    name: str
    args: tuple[int, ...] = ()


class Book:
    """One env's episodes, and the rows that follow from what happens to them."""

    def __init__(self, env_id: int, options: Options) -> None:
        self.env_id, self._options = env_id, options
        self._seeded_as = env_id  # which a state takes along
        self.same_step = options.autoreset in (None, "same_step")
        self.episode, self.seed, self.steps, self._return = -1, 0, 0, 0.0
        self.ended, self.broken = True, False
        self.shown: Row = {"decision_id": 0}  # of the latest decision
        self.row: Row = {}
        self.open()

    @property
    def place(self) -> Place:
        return self.episode, self.seed, self.shown["decision_id"]

    @property
    def next_seed(self) -> int | None:
        """For the episode just numbered. None if it goes on from the env's random stream."""
        if self._options.seeding == "episode":
            return self.own_seed
        if self.broken:
            return seed_after_a_fault(self._options.seed or 0, self._seeded_as, self.episode)
        return None if self.episode else (self._options.seed or 0) + self.env_id

    @property
    def own_seed(self) -> int:
        return episode_seed(self._options.seed or 0, self._seeded_as, self.episode)

    def open(self) -> None:
        """Begin a command, with a row that shows no step."""
        self.row, self._before = dict(NO_STEP), self.shown

    def stepped(self, reward: float, terminated: bool, truncated: bool, decision: Row) -> None:
        self._return += reward
        self.steps += 1
        self.row.update(
            rewards=reward, terminated=terminated, truncated=truncated, valid=True,
            episode_return=self._return, episode_length=self.steps,
        )  # fmt: skip
        self.shown = {"decision_id": self.steps, **decision}
        if terminated or truncated:
            self._end()

    def cut(self, status: Status, *, paid: bool = True) -> None:
        """A fault in a step or before it. Unless ``paid``, it is not this env's, and no step."""
        self.row["engine_status"], self.broken = status, True
        self.shown = {**self.shown, "infos": {}}
        if not self.ended:
            reward = self._options.fault_reward * paid
            self.row.update(
                rewards=reward, truncated=True, episode_return=self._return + reward,
                episode_length=self.steps + paid,
            )  # fmt: skip
            self._end()

    def number(self) -> None:
        self.episode += 1
        self.shown = {"decision_id": 0}

    def failed(self, status: Status) -> None:
        """A reset did. Until one works, the row repeats the decision before this command."""
        self.row["engine_status"] = self.row["engine_status"] or status
        self.ended = self.broken = True
        self.shown = {name: x for name, x in self._before.items() if name != "infos"}

    def begun(self, decision: Row) -> None:
        self.steps, self._return, self.ended, self.broken = 0, 0.0, False, False
        self.shown = {"decision_id": 0, **decision}

    def hold(self) -> None:
        """Other envs are reset. This one's step is repeated, but is not to be learned from."""
        status = self.row["engine_status"]
        self.open()
        self.row = {"valid": False, "engine_status": status}
        self.shown = {name: x for name, x in self.shown.items() if name != "infos"}

    def close(self) -> Row:
        return {
            "env_id": self.env_id, **self.row, "episode_index": self.episode,
            "episode_seed": self.seed, **self.shown,
        }  # fmt: skip

    def _end(self) -> None:
        self.ended = True
        if self.same_step:
            self.row["final_obs"] = self.shown["obs"]
            if "infos" in self.shown:
                self.row["final_infos"] = self.shown["infos"]


class Twin(abc.ABC):
    """Of the envs that fail together: one, or a batched shard."""

    batched = False
    agents = 1  # rows per env

    def __init__(self, envs: range, options: Options, ledger: Ledger) -> None:
        self.envs, self.options, self.ledger = envs, options, ledger
        self.books = [Book(env, options) for env in envs]

    @abc.abstractmethod
    def step(self, actions: list[int], received: list[Row]) -> list[Row]:
        """The rows that are due. ``received`` only settles what the documentation leaves open."""

    @abc.abstractmethod
    def reset(self, env_ids: Collection[int], received: list[Row]) -> list[Row]:
        """The same, for a reset that may name none of its envs."""

    def choose(self, draws: list[float]) -> list[int]:
        """An action for each row, from numbers between 0 and 1."""
        return [int(x * 5) for x in draws]

    def expected(self) -> list[Row]:
        return [book.close() for book in self.books]

    def copy_for(self, envs: range) -> "Twin":
        """The twin of those envs, once they have been given the states of these."""
        twin = copy.deepcopy(self, {id(x): x for x in (self.ledger, self.options)})
        twin.envs = envs
        for book, env in zip(twin.books, envs, strict=True):
            book.env_id = env
        return twin


class TalliedTwin(Twin):
    """Of an env of ``faulty`` under its wrapper."""

    def __init__(self, envs: range, options: Options, ledger: Ledger) -> None:
        super().__init__(envs, options, ledger)
        keywords = {**(options.env_kwargs or {}), "armed": False, "roll": None}
        self.env: Any = (
            faulty.vector(len(envs), **keywords) if self.batched else faulty.single(**keywords)
        )
        self.core: Any = self.env.unwrapped
        self.pending = Status.OK  # a death in a call, which the next step shows
        self._crashed = False

    def call(self, request: Request) -> Any:
        """What the request returns. If it sets ``pending``, it has had no effect."""
        due = "exit" if request.name == "end_process" else None
        self.pending = self.ledger.outcome(self.envs[0], "call", self.books[0].place, due)
        if self.pending:
            self._crashed = True
            return None
        holder = self.core if hasattr(self.core, request.name) else self.env
        if request.how == "set_attr":
            return setattr(holder, request.name, *request.args)
        found = getattr(holder, request.name)
        return found(*request.args) if request.how == "call" else found

    def attempt(self, stage: str, *args: Any, **kwargs: Any) -> tuple[Status, Any]:
        """Step or reset. A call that faults leaves the wrapper as it was."""
        if self._crashed:
            self.core.age, self._crashed = 0, False
        before = self.env.tally, self.core.age
        result = getattr(self.env, stage)(*args, **kwargs)
        status = self.ledger.outcome(self.envs[0], stage, self.books[0].place, self.core.due)
        if status:
            self.env.tally, self.core.age = before
            self._crashed = status in DEATHS
        return status, result


class SingleTwin(TalliedTwin):
    def step(self, actions: list[int], received: list[Row]) -> list[Row]:
        (book,), status, self.pending = self.books, self.pending, Status.OK
        book.open()
        rested = book.ended
        if not (status or rested):
            status, (obs, reward, terminated, truncated, info) = self.attempt("step", actions[0])
            if not status:
                book.stepped(reward, terminated, truncated, self._decision(obs, info))
        if status:
            book.cut(status)
        if rested or (book.ended and book.same_step):
            self._begin(book)
        return self.expected()

    def reset(self, env_ids: Collection[int], received: list[Row]) -> list[Row]:
        (book,) = self.books
        if book.env_id in env_ids:
            book.open()
            self._begin(book)
        else:
            book.hold()
        return self.expected()

    def _begin(self, book: Book) -> None:
        for _ in range(MAX_RESETS):
            book.number()
            if (seed := book.next_seed) is not None:
                book.seed = seed
            status, (obs, info) = self.attempt("reset", seed=seed)
            if not status:
                book.begun(self._decision(obs, info))
                return
            book.failed(status)

    def _decision(self, obs: np.ndarray, info: dict[str, int]) -> Row:
        return {"obs": obs, "infos": info}


class TurnsTwin(SingleTwin):
    def step(self, actions: list[int], received: list[Row]) -> list[Row]:
        mover = self.books[0].shown.get("actor")
        (row,) = super().step(actions, received)
        if row["valid"] or row["truncated"]:
            paid = [row["rewards"], -row["rewards"] * row["valid"]]
            row.update(last_actor=mover, seat_rewards=paid[::-1] if mover else paid)
        return [row]

    def _decision(self, obs: np.ndarray, info: dict[str, int]) -> Row:
        actor = info["state"] % 2
        return {"obs": obs, "infos": {**info, "actor": actor}, "actor": actor}


class ParallelTwin(SingleTwin):
    agents = 2

    def step(self, actions: list[int], received: list[Row]) -> list[Row]:
        return super().step([actions[0] + 2 * actions[1]], received)

    def expected(self) -> list[Row]:
        row = {**self.books[0].close(), "needs_action": not self.books[0].ended}
        backwards: Row = {name: row[name][::-1] for name in ("obs", "final_obs") if name in row}
        return [{**row, "agent_id": 0}, {**row, **backwards, "agent_id": 1}]


class VectorTwin(TalliedTwin):
    batched = True

    def step(self, actions: list[int], received: list[Row]) -> list[Row]:
        books, status, self.pending = self.books, self.pending, Status.OK
        for book in books:
            book.open()
        rested = all(book.ended for book in books)
        if not status and not books[0].broken:
            status, result = self.attempt("step", np.array(actions))
            if not status:
                self._stepped(*result)
                return self.expected()
        for book, code in zip(books, self._shares(status, received), strict=True):
            book.cut(code, paid=code != Status.COLLATERAL)
        if rested or books[0].same_step:
            self._begin(books, received)
        return self.expected()

    def reset(self, env_ids: Collection[int], received: list[Row]) -> list[Row]:
        for book in self.books:
            book.open() if book.env_id in env_ids else book.hold()
        if due := [book for book in self.books if book.env_id in env_ids]:
            self._begin(due, received)
        return self.expected()

    def _shares(self, status: Status, received: list[Row]) -> list[Status]:
        """NaN is the last row's fault. After a later death the whole shard may be blamed."""
        shares = [status] * len(self.books)
        if status == Status.BAD_OUTPUT and self.core.due == "nan":
            for i, row in enumerate(received[:-1]):
                shares[i] = status if row["engine_status"] == status else Status.COLLATERAL
        return shares

    def _stepped(self, obs: Any, rewards: Any, ended: Any, cut: Any, info: Any) -> None:
        steps = zip(rewards.tolist(), ended.tolist(), cut.tolist(), strict=True)
        for i, (book, step) in enumerate(zip(self.books, steps, strict=True)):
            rested = book.ended
            if not rested:
                last = info["final_obs"] if book.same_step and any(step[1:]) else obs
                book.stepped(*step, self._decision(last[i]))
            if rested or (book.ended and book.same_step):
                book.number()
                book.begun(self._decision(obs[i]))

    def _begin(self, due: list[Book], received: list[Row]) -> None:
        """A reset that fails ends the other envs' episodes too, and all are then reset."""
        for _ in range(MAX_RESETS):
            for book in due:
                book.number()
            seed = due[0].next_seed
            for i, book in enumerate(due if seed is not None else ()):
                book.seed = seed + i  # type: ignore[operator]
            mask = np.array([book in due for book in self.books])
            status, (obs, _) = self.attempt("reset", seed=seed, options={"reset_mask": mask})
            if not status:
                for book in due:
                    book.begun(self._decision(obs[book.env_id - self.envs[0]]))
                return
            for book, code in zip(self.books, self._shares(status, received), strict=True):
                if book not in due:
                    book.row = dict(NO_STEP)
                    book.cut(status, paid=False)
                book.failed(code)
            due = self.books

    def _decision(self, obs: np.ndarray) -> Row:
        return {"obs": obs, "infos": {"age": self.core.age}}
