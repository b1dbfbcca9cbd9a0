"""The classes of step, by the names under which recipes and saved files know them.

Users' classes are kept apart, so that none can take the place of one of ours, now or when we add
a step of the same name.
"""

from typing import Any

BUILT_IN: dict[str, Any] = {}
CUSTOM: dict[str, Any] = {}


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "streamscale"


def kind_of(cls: Any) -> str:
    """A class that only inherits its name must not be mistaken for its parent."""
    return str(cls.name if "name" in vars(cls) else f"{cls.name}:{cls.__name__}")


def enrol(cls: Any) -> None:
    """The latest class of a name wins, as when a notebook's cell is run again."""
    if is_built_in(cls):
        if "name" in vars(cls):
            BUILT_IN[cls.name] = cls
        return
    if not hasattr(cls, "name"):
        cls.name = cls.__name__.lower()
    CUSTOM[kind_of(cls)] = cls
