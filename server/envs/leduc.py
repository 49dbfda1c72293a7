"""Leduc hold'em: a two-seat card game with hidden information, small enough to learn quickly."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from envloom.shared.events import EventLog

FOLD, CALL, RAISE = range(3)

_ACTION_NAMES = ("fold", "call", "raise")
_RANKS = ("jack", "queen", "king")
_RAISE_SIZES = (2, 4)
_MAX_RAISES = 2
_MAX_MOVES = 4  # check, raise, raise, call


class LeducPoker(gymnasium.Env[np.ndarray, int]):
    """One hand of Leduc hold'em, with two jacks, two queens and two kings.

    Each seat pays one chip and gets one card. There are two rounds of betting, both opened by
    seat 0, and a board card is turned up between them. A raise is 2 chips in the first round and
    4 in the second, at most twice a round. A pair with the board wins, or else the higher card.

    Actions are 0 to fold, 1 to check or call, and 2 to raise. One that the mask forbids is
    played as a call, and logged as ``illegal_action``.

    The observation is 23 flags for the seat to act, or for seat 0 once the hand is over: its
    card (3), the board (3), its seat (1), and each round's moves as a call or a raise (16).

    Rewards are chips, paid at the end. ``reward_components`` splits the reward into chips from
    a fold and chips from a showdown. ``decision_kind`` is the round, 0 or 1.
    """

    num_seats = 2

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 1, (23,), np.int8)
        self.action_space = spaces.Discrete(3)  # type: ignore[assignment]
        self.events = EventLog()
        self._cards = [0, 0, 0]  # seat 0's, seat 1's and the board
        self._stakes = [1, 1]
        self._rounds: list[list[int]] = [[]]
        self._actor = -1

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Deal a new hand."""
        super().reset(seed=seed)
        self._cards = (self.np_random.permutation(6)[:3] // 2).tolist()
        self._stakes = [1, 1]
        self._rounds = [[]]
        self._actor = 0
        self.events.clear()
        for seat in range(self.num_seats):
            self.events.add("deal", _RANKS[self._cards[seat]], viewer=seat)
        return self._observe(), self._info((0.0, 0.0))

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Play one move of the seat to act, and return that seat's reward."""
        seat = self._actor
        if seat < 0:
            raise gymnasium.error.ResetNeeded("no hand is in play: call reset")
        if action not in (FOLD, CALL, RAISE):
            raise ValueError(f"expected action 0, 1 or 2 but received {action!r}")
        move = int(action)
        if not self._legal()[move]:
            self.events.add("illegal_action", _ACTION_NAMES[move], viewer=seat)
            move = CALL
        self.events.add(_ACTION_NAMES[move], np.array([seat], np.uint8))

        reward = self._play(seat, move)
        info = self._info((reward, 0.0) if move == FOLD else (0.0, reward))
        info["seat_rewards"] = (reward, 0.0 - reward) if seat == 0 else (0.0 - reward, reward)
        return self._observe(), reward, self._actor < 0, False, info

    def action_masks(self) -> np.ndarray:
        """Which of fold, call and raise the seat to act may play."""
        return np.array(self._legal())

    def state_bytes(self) -> bytes:
        """The whole state, with the cards that the observation hides."""
        moves = b"\xff".join(map(bytes, self._rounds))
        return bytes([*self._cards, *self._stakes, self._actor + 1]) + moves

    def _legal(self) -> tuple[bool, bool, bool]:
        if self._actor < 0:
            return False, False, False
        raises = self._rounds[-1].count(RAISE)
        return raises > 0, True, raises < _MAX_RAISES

    def _play(self, seat: int, move: int) -> float:
        moves = self._rounds[-1]
        moves.append(move)
        if move == FOLD:
            self._actor = -1
            return -float(self._stakes[seat])
        raised = _RAISE_SIZES[len(self._rounds) - 1] if move == RAISE else 0
        self._stakes[seat] = self._stakes[1 - seat] + raised
        if move == RAISE or len(moves) == 1:
            self._actor = 1 - seat
        elif len(self._rounds) == 1:
            self._rounds.append([])
            self._actor = 0
            self.events.add("board", _RANKS[self._cards[2]])
        else:
            self._actor = -1
            return self._showdown(seat)
        return 0.0

    def _showdown(self, seat: int) -> float:
        *hands, board = self._cards
        self.events.add("showdown", *(_RANKS[card] for card in hands))
        own, other = ((hands[who] == board, hands[who]) for who in (seat, 1 - seat))
        return float(self._stakes[seat] * ((own > other) - (own < other)))

    def _observe(self) -> np.ndarray:
        seat = max(self._actor, 0)
        obs = np.zeros(23, np.int8)
        obs[self._cards[seat]] = 1
        obs[3 + self._cards[2]] = len(self._rounds) == 2
        obs[6] = seat
        for round_index, moves in enumerate(self._rounds):
            for turn, move in enumerate(moves):
                if move != FOLD:
                    obs[7 + 2 * (round_index * _MAX_MOVES + turn) + (move == RAISE)] = 1
        return obs

    def _info(self, reward_components: tuple[float, float]) -> dict[str, Any]:
        kind = -1 if self._actor < 0 else len(self._rounds) - 1
        return {"actor": self._actor, "decision_kind": kind, "reward_components": reward_components}
