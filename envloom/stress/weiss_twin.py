"""The twin of a weiss-sim shard: an engine of one game for each env, with illegal moves planted."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import weiss_sim

from envloom.shared.faults.status import DEATHS, Status
from envloom.shared.options import Options
from envloom.stress.ledger import Discrepancy, Ledger
from envloom.stress.twins import Book, Row, Twin

_ILLEGAL = 0.03  # of the actions


@functools.cache
def _deck() -> list[int]:
    name = "preset:starter_deck_ws02_v1"
    return weiss_sim.cards.resolve_deck(name, rules_profile="approx", card_pool="all")


class _Game:
    def __init__(self, book: Book, keywords: dict[str, Any]) -> None:
        self.book, self._out = book, weiss_sim.BatchOutMinimal(1)
        self._engine = weiss_sim.EnvPool.new_rl_train(
            1, deck_lists=[_deck()] * 2, num_threads=1, **keywords
        )

    def begin(self) -> None:
        book = self.book
        book.seed = book.own_seed if book.broken or (seed := book.next_seed) is None else seed
        self._engine.reset_indices_with_episode_seeds_into([0], [book.seed], self._out)
        book.begun(self._decision())

    def step(self, action: int) -> None:
        out = self._out
        self._engine.step_into(np.array([action], np.uint32), out)
        truncated = out.truncated.item()
        terminated = out.terminated.item() or truncated
        self.book.stepped(out.rewards.item(), terminated, truncated, self._decision())

    def _decision(self) -> Row:
        out = self._out
        numbers = {x: getattr(out, x).item() for x in ("actor", "decision_kind", "decision_id")}
        return {"obs": out.obs[0].copy(), "masks": out.masks[0].astype(bool), **numbers}


class WeissTwin(Twin):
    batched = True

    def __init__(self, envs: range, options: Options, ledger: Ledger) -> None:
        super().__init__(envs, options, ledger)
        self._games = [_Game(book, options.env_kwargs or {}) for book in self.books]

    def choose(self, draws: list[float]) -> list[int]:
        actions = []
        for book, draw in zip(self.books, draws, strict=True):
            choices = np.flatnonzero(book.shown["masks"] ^ (draw < _ILLEGAL))
            actions.append(int(choices[int(draw * len(choices))]) if len(choices) else 0)
        return actions

    def step(self, actions: list[int], received: list[Row]) -> list[Row]:
        refused = []
        for book, action in zip(self.books, actions, strict=True):
            book.open()
            if not (book.ended or book.shown["masks"][action]):
                refused.append(book)
                self.ledger.outcome(book.env_id, "step", book.place, "illegal_action")
        if codes := self._deaths():
            return self._lost(codes | {Status.ACTION_ERROR}, received, self.books)
        for game, action in zip(self._games, actions, strict=True):
            book, rested = game.book, game.book.ended
            if book in refused:
                book.cut(Status.ACTION_ERROR)
            elif not rested:
                game.step(action)
            if rested or (book.ended and book.same_step):
                book.number()
                game.begin()
        return self.expected()

    def reset(self, env_ids: Collection[int], received: list[Row]) -> list[Row]:
        for book in self.books:
            book.open() if book.env_id in env_ids else book.hold()
        if any(env in env_ids for env in self.envs) and (codes := self._deaths()):
            return self._lost(codes, received, [x for x in self.books if not x.ended])
        for game in self._games:
            if game.book.env_id in env_ids:
                game.book.number()
                game.begin()
        return self.expected()

    def _deaths(self) -> set[Status]:
        """Those in the engine, which only a signal causes, and which cost the whole shard."""
        codes, queue = set(), self.ledger.unshown[self.envs[0]]
        while queue and (panic := queue[0]).code in DEATHS:
            place = panic.episode_index, panic.episode_seed, panic.decision_id
            codes.add(self.ledger.outcome(panic.env_id, panic.stage, place, None))
        return codes

    def _lost(self, codes: set[Status], received: list[Row], cut: list[Book]) -> list[Row]:
        """Each row must be flagged. The pool says how many episodes the deaths have used up."""
        for game, row in zip(self._games, received, strict=True):
            book, status = game.book, row["engine_status"]
            if status not in codes:
                raise Discrepancy(f"env {book.env_id} lost its engine, but has status {status}")
            book.row = {"engine_status": status, "valid": False, "terminated": False}
            book.row["truncated"] = book in cut and not book.ended
            book.ended = book.broken = True
            if row["episode_index"] > book.episode:
                book.episode = row["episode_index"]
                game.begin()
        return self.expected()
