"""What passes between the learner and one async env: a header and a pickle, each way.

A request is a tuple of a name and its arguments. Reports store requests, so these are a format:

    ("build", env_kwargs, the seed of the global generators)
    ("reset", seed, options, a seed for an env that can take one)
    ("step", action)
    ("call", name, args, kwargs)

A reply is a ``Reply`` and a value, and its header repeats the request's command. Both travel in
packets, since a stream would wake the worker each time that the learner has read from it.
"""

import struct

HEADER = struct.Struct("<QI")  # the command, and the size of the pickle
MAX_PICKLE = 64 << 20
PACKET_BYTES = 1 << 16


class Reply:
    """These are the kinds of reply. They are plain numbers, which pickle quickest."""

    VALUE = 0
    FAULT = 1  # with a status and a `Cause`
    RAISED = 2  # with the `Cause` of an exception in a `call`, after which the env goes on
    REFUSED = 3  # with a reason; the env is as it was


def too_large(what: str, size: int) -> str:
    return f"{what}: expected at most {MAX_PICKLE:,} bytes when pickled but received {size:,}"
