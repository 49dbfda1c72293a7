"""Values of which each env gets its own."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from envloom.shared.checks import wrong
from envloom.shared.memory.mailbox import dumps_by_value


class PerEnv:
    """One value for each env, in the order of ``env_ids``. A plain list is one value for all.

    It stands for the ``options`` of ``reset`` or one of their entries, for an argument of
    ``call``, or for the value of ``set_attr``.

    >>> PerEnv(range(3))
    PerEnv([0, 1, 2])
    """

    def __init__(self, values: Iterable[Any]) -> None:
        if isinstance(values, (str, bytes, Mapping, set)) or not isinstance(values, Iterable):
            raise TypeError(wrong("PerEnv", "a list with a value for each env", values))
        self.values = list(values)

    def __repr__(self) -> str:
        return f"PerEnv({self.values!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "PerEnv stands only for the options of reset or one of their entries, an argument of "
            "call, or the value of set_attr, and cannot be nested more deeply"
        )


def pickled_options(options: Any, count: int) -> list[bytes | None]:
    """Each env's options for a reset."""
    split = _each if isinstance(options, PerEnv) else _each_entry
    each = split(options, count, "options")
    if each is None:
        return [None if options is None else dumps_by_value(options)] * count
    return [None if own is None else dumps_by_value(own) for own in each]


def pickled_payloads(kind: str, payload: Any, count: int) -> list[bytes]:
    """Each env's payload for a ``Call`` of this kind."""
    each = _each(payload, count, "value")
    if kind == "call":
        args, kwargs = payload
        given = _each_entry({**dict(enumerate(args)), **kwargs}, count, "arguments")
        if given is not None:
            each = [(tuple(map(own.pop, range(len(args)))), own) for own in given]
    return [dumps_by_value(payload)] * count if each is None else list(map(dumps_by_value, each))


def _each(value: Any, count: int, what: str) -> list[Any] | None:
    if not isinstance(value, PerEnv):
        return None
    if len(value.values) != count:
        raise ValueError(wrong(what, f"{count} values in PerEnv, one per env,", len(value.values)))
    return value.values


def _each_entry(entries: Any, count: int, what: str) -> list[Any] | None:
    if not isinstance(entries, Mapping):
        return None
    own = {key: _each(x, count, f"{what}[{key!r}]") for key, x in entries.items()}
    columns = {key: values for key, values in own.items() if values is not None}
    if not columns:
        return None
    return [{**entries, **{key: x[i] for key, x in columns.items()}} for i in range(count)]
