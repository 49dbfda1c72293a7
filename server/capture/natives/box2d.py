"""Box2D cannot copy a world, so an episode in one is played again from its reset."""

from typing import Any

PACKAGE = "Box2D"


def is_world(value: Any) -> bool:
    """Tells whether this is a world. One that has been used remembers bodies that have gone."""
    return any(
        x.__module__.startswith(PACKAGE) and x.__name__ == "b2World" for x in type(value).mro()
    )
