"""Gives an env global generators of its own, though it shares its process with other envs.

Code holds on to the global generator objects, as ``from random import choice`` does, so they must
stay. Their own ways to read and set a state cost ten steps of a small env. So their bytes are
copied in before each call, and out if it has changed them. Where those bytes lie is each library's
own business, so that is found by seeding the generator and searching for what it says it holds.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from envloom.shared import generators
from envloom.shared.speedups import Pairs, call_with, copy_all

logger = logging.getLogger("envloom.worker")
Result = TypeVar("Result")

_WORDS = 624 * 4  # the bytes of a Mersenne Twister
_OF_RANDOM: Any = random.random.__self__  # type: ignore[attr-defined]


class OwnGenerators:
    """This holds one env's states of ``random``, ``np.random`` and torch's CPU generator.

    For an env that ``is_alone`` in its shard, they are simply the process's.
    """

    def __init__(self, seed: int | None = None, *, is_alone: bool = True) -> None:
        self.is_alone, self._lacks_torch = is_alone, True
        # The live places, this env's bytes for them, and what `random` keeps outside its bytes.
        self._own: list[Any] = [[], bytearray(), None]
        self._call = functools.partial(call_with, self._own, vars(_OF_RANDOM))
        self._seed, self._as_seeded = 0, -1
        if not is_alone:
            self._add(*_of_random(), *_of_numpy())
        if seed is not None:
            self.seed(seed)

    def _add(self, *places: memoryview) -> None:
        self._own[0] += places
        self._own[1] += b"".join(places)

    def seed(self, seed: int) -> None:
        self._seed = seed & 0xFFFF_FFFF
        self.call(generators.seed_all, self._seed)
        self._as_seeded = self._checksum()

    def _checksum(self) -> int:
        return zlib.crc32(self._own[1])

    def around(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Returns the function as the env is to call it. It takes no keywords."""
        return function if self.is_alone else functools.partial(self._call, function)

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls it so too, and takes in torch if that is imported meanwhile."""
        if self.is_alone:
            return function(*args)
        if self._lacks_torch and "torch" in sys.modules:
            self._take_in_torch(was_imported_here=False)
        try:
            return self._call(function, *args)
        finally:
            if self._lacks_torch and "torch" in sys.modules:
                self._take_in_torch(was_imported_here=True)

    def _take_in_torch(self, *, was_imported_here: bool) -> None:
        generator, self._lacks_torch = sys.modules["torch"].default_generator, False
        if not was_imported_here or generator.initial_seed() >> 32:  # torch drew that seed itself
            generator.manual_seed(self._seed)
        is_as_seeded = (
            self._checksum() == self._as_seeded and generator.initial_seed() == self._seed
        )
        self._add(*_of_torch(generator))
        self._as_seeded = self._checksum() if is_as_seeded else -1

    def saved(self) -> bytes:
        """Returns them for ``put_back``: just their seed, if they are still as seeded."""
        if self._own[0] and self._checksum() == self._as_seeded:
            return pickle.dumps(self._seed)
        return self.call(generators.saved)

    def put_back(self, states: bytes) -> None:
        if isinstance(seed := pickle.loads(states), int):
            self.seed(seed)
        else:
            self.call(generators.put_back, states)


class SetAside:
    """This keeps the process's generators, or those of these names, until ``put_back``."""

    def __init__(self, names: Collection[str] = ("random", "np.random", "torch")) -> None:
        self._names, self._has_random = names, "random" in names
        self._places: list[list[memoryview]] = []
        self._saving: Pairs = []
        self._restoring: Pairs = []
        self._rest: Any = None  # what `random` keeps outside its bytes; or else all their states

    def save(self) -> None:
        if (places := _places()) is not self._places:
            found = zip(generators.global_generators(), places, strict=False)
            live = [x for each, own in found if each.name in self._names for x in own]
            self._places, self._saving = places, [(memoryview(bytearray(x)), x) for x in live]
            self._restoring = [(live, copy) for copy, live in self._saving]
        copy_all(self._saving)
        if places:
            self._rest = _OF_RANDOM.gauss_next
        else:
            chosen = (x for x in generators.global_generators() if x.name in self._names)
            self._rest = [(each, each.save()) for each in chosen]

    def put_back(self) -> None:
        copy_all(self._restoring)
        if not self._places:
            for generator, state in self._rest:
                generator.put_back(state)
        elif self._has_random:
            _OF_RANDOM.gauss_next = self._rest


def positions() -> list[object]:
    """Returns a value for each global generator, which any draw from it changes."""
    found: list[object] = [b"".join(each) for each in _places()]
    return found or [each.position() for each in generators.global_generators()]


def _places() -> list[list[memoryview]]:
    """Returns nothing unless the bytes of each are known. NumPy's can be replaced by another."""
    torch, bits = sys.modules.get("torch"), np.random.get_bit_generator()  # type: ignore[attr-defined]
    return _of_all(bits, torch and torch.default_generator)


@functools.lru_cache(1)
def _of_all(bits: object, of_torch: object) -> list[list[memoryview]]:
    found = [_of_random(), _of_numpy(), *([_of_torch(of_torch)] if of_torch else [])]
    is_known = all(found) and vars(found[1][0].obj)["owner"] is bits
    return found if is_known else []


def _bytes_at(address: int, size: int, owner: object) -> memoryview:
    memory = (ctypes.c_ubyte * size).from_address(address)
    vars(memory)["owner"] = owner  # which must outlive the view
    return memoryview(memory).cast("B")


def _checked(name: str, places: list[memoryview], draw: Callable[[], object]) -> list[memoryview]:
    """Returns these places if putting their bytes back makes the generator repeat itself."""
    before = list(map(bytes, places))

    def draw_and_put_back() -> object:
        drawn = draw()
        for place, data in zip(places, before, strict=True):
            place[:] = data
        return drawn

    if places and draw_and_put_back() == draw_and_put_back():
        return places
    logger.warning("envs share this version of %s: pass isolate=True if they draw from it", name)
    return []


def _words_in(memory: memoryview, words: object, before: int, after: int) -> list[memoryview]:
    """Finds a twister's words, and returns them with the bytes around that belong to them."""
    start = bytes(memory).find(np.array(words, np.uint32).tobytes())
    return [memory[start - before : start + _WORDS + after]] if start >= before else []


@functools.cache
def _of_random() -> list[memoryview]:
    memory = _bytes_at(id(_OF_RANDOM), type(_OF_RANDOM).__basicsize__, _OF_RANDOM)
    places = _words_in(memory, random.getstate()[1][:-1], 4, 0)  # an index comes before them
    return _checked("random", places, lambda: random.getrandbits(64 * 1000))


@functools.cache
def _of_numpy() -> list[memoryview]:
    legacy: Any = np.random.random.__self__  # type: ignore[attr-defined]
    bits, places = np.random.get_bit_generator(), []  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        state, mark = legacy.get_state(), np.float64(np.pi)
        legacy.set_state((*state[:3], 1, mark))  # a normal that is kept for the next draw
        memory = _bytes_at(id(legacy), type(legacy).__basicsize__, legacy)
        at = bytes(memory).find(mark.tobytes())
        legacy.set_state(state)
        words = _words_in(_bytes_at(bits.ctypes.state_address, _WORDS + 4, bits), state[1], 0, 4)
        places = [*words, memory[at - 8 : at + 8]] if words and at >= 8 else []
    return _checked("np.random", places, lambda: np.random.normal(size=999).tolist())


@functools.cache
def _of_torch(generator: Any) -> list[memoryview]:
    """Before its words come the seed and three counts, and after them two kept normals."""
    torch, before, after = sys.modules["torch"], 20, 28
    words = generator.get_state().numpy()[24:][: 2 * _WORDS].view(np.uint64)
    memory = _bytes_at(generator._cdata, 128 + _WORDS + after, generator)  # noqa: SLF001
    places = _words_in(memory, words, before, after)
    draws = [(size, kind) for size in (1, 1024) for kind in (torch.float32, torch.float64)]
    return _checked(
        "torch", places, lambda: [torch.randn(n, dtype=x, device="cpu").tolist() for n, x in draws]
    )


def raw_state(generator: object) -> memoryview | None:
    """Returns the live bytes of a PCG64 generator, which cost far less to read than its state."""
    bits = generator.bit_generator if type(generator) is np.random.Generator else None
    return _of_pcg64(bits) if type(bits) is np.random.PCG64 and _is_pcg64_known() else None


def public_state(raw: bytes) -> Mapping[str, Any]:
    """Turns such bytes into the state that NumPy takes."""
    _of_pcg64(bits := np.random.PCG64(0))[:] = raw
    return bits.state


def _of_pcg64(bits: Any) -> memoryview:
    """A pointer to its two words comes first, then half a draw that it keeps, then the words."""
    start = bits.ctypes.state_address + 8
    size = ctypes.c_size_t.from_address(start - 8).value + 32 - start
    return _bytes_at(start, size if size in (40, 48) else 0, bits)


@functools.cache
def _is_pcg64_known() -> bool:
    (generator := np.random.default_rng(1)).integers(9, dtype=np.uint32)
    return public_state(bytes(_of_pcg64(generator.bit_generator))) == generator.bit_generator.state
