"""Sending an OmegaConf config to the workers, with the resolvers that its values call.

Resolvers are registered in the process, and a config's own pickle has none of them. OmegaConf has
no public way to list them. Panic reports hold such pickles, so ``_new_config`` must keep its name.
"""

import contextlib
import functools
import importlib
import pickle
import sys
from typing import Any

from envloom.shared.pickling import by_value

_CONTAINERS, _HYDRA = "omegaconf.basecontainer", "hydra.core.hydra_config"


def is_config(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(_CONTAINERS), "BaseContainer", ()))


def pickled_resolvers() -> bytes:
    """Those of this process that are not OmegaConf's own, and the config that Hydra's reads."""
    resolvers, hydra_config = {}, b""
    for name, resolver in _registry().items():
        if not name.startswith("oc."):
            with contextlib.suppress(Exception):  # it matters only if an env calls it
                resolvers[name] = by_value(resolver)
    if (hydra := sys.modules.get(_HYDRA)) and hydra.HydraConfig.initialized():
        with contextlib.suppress(Exception):
            hydra_config = by_value(hydra.HydraConfig.instance().cfg)
    return pickle.dumps((resolvers, hydra_config), 5)


def reduce_config(config: Any, resolvers: bytes) -> tuple[Any, ...]:
    """Return the config's own reduction, changed so that loading it registers the resolvers."""
    _, _, *rest = config.__reduce_ex__(5)
    return _new_config, (type(config), resolvers), *rest


def _new_config(kind: type[Any], resolvers: bytes) -> Any:
    _register(resolvers)
    return object.__new__(kind)


@functools.lru_cache(1)  # every node of a config asks
def _register(pickled: bytes) -> None:
    """What this process has already stays, since it may be a learner that replays a report."""
    resolvers, hydra_config = pickle.loads(pickled)
    for name in resolvers.keys() - _registry().keys():
        with contextlib.suppress(Exception):
            _registry()[name] = pickle.loads(resolvers[name])
    if hydra_config and not (hydra := importlib.import_module(_HYDRA).HydraConfig).initialized():
        hydra.instance().cfg = pickle.loads(hydra_config)


def _registry() -> dict[str, Any]:
    return sys.modules[_CONTAINERS].BaseContainer._resolvers  # noqa: SLF001
