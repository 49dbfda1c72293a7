"""One spec from those of a pool's envs, shards or nodes: refusing unlike ones, or joining them."""

import dataclasses

from envloom.shared.errors import SpecMismatch
from envloom.shared.spaces.joining import RowSpaces, Unjoinable, advice
from envloom.shared.spaces.spec import Spec


class PoolSpec:
    """``add`` the parts in the order of their envs, and then take the ``spec``."""

    def __init__(self, *, pad: bool, same_bounds: bool, first_env_id: int) -> None:
        self._pad, self._same_bounds, self._first_env_id = pad, same_bounds, first_env_id
        self._parts: list[Spec] = []
        self._seen: set[str] = set()
        self._variants: dict[str, tuple[int, tuple[RowSpaces, ...]]] = {}
        self._variant_of: list[int] = []

    def add(self, envs: range, spec: Spec) -> None:
        if not self._parts:
            self._first_env, self._joined = self._first_env_id + envs.start, spec.joined
        self._parts.append(spec)
        if (key := repr([spec.identity(), spec.masked])) not in self._seen:
            self._seen.add(key)
            self._admit(self._first_env_id + envs.start, spec)
        numbers = [
            self._variants.setdefault(
                repr([row.identity() for row in rows]) if spec.variants else key,
                (len(self._variants), rows),
            )[0]
            for rows in spec.variants or [(spec.joined,)]
        ]
        self._variant_of += [numbers[k] for k in spec.variant_of] or numbers * len(envs)

    def _admit(self, env: int, spec: Spec) -> None:
        first, bounds = self._parts[0], self._same_bounds
        if spec is first and not self._pad:  # a summary is dear, in each of a thousand workers
            return
        both = f"env {env} has {spec.summary()} and env {self._first_env} has {first.summary()}"
        if _within(spec, first.joined).identity() != first.identity():
            raise SpecMismatch(
                "the envs of a pool must have the same spaces, agents and seats, and rewards of "
                f"one shape. pad=True joins only observations and actions, but {both}"
            )
        if self._pad:
            try:
                self._joined = self._joined.join(spec.joined)
            except Unjoinable as error:
                raise SpecMismatch(
                    f"pad=True cannot join the spaces: {error}. Here {both}"
                ) from None
        elif spec.identity(bounds=bounds) != first.identity(bounds=bounds):
            raise SpecMismatch(
                f"the envs of a pool must have the same spaces, but {both}. "
                + advice(first.joined, spec.joined)
            )

    def spec(self) -> Spec:
        variants = tuple(rows for _, rows in self._variants.values())
        is_plain = len(variants) == 1 and not self._parts[0].variants
        return dataclasses.replace(
            _within(self._parts[0], self._joined),
            time_limit=max((x.time_limit for x in self._parts if x.time_limit), default=None),
            some_unlimited=any(x.some_unlimited or not x.time_limit for x in self._parts),
            variants=() if is_plain else variants,
            variant_of=tuple(self._variant_of) if len(variants) > 1 else (),
        )


def _within(spec: Spec, joined: RowSpaces) -> Spec:
    return dataclasses.replace(spec, **joined._asdict())
