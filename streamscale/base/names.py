"""Pickles name a public class by the module that users import it from.

A stored pickle then survives any move of the code. The class keeps its true `__module__`, by which
`inspect`, `help` and debuggers find its source.
"""

import copyreg
import sys
from functools import partial
from importlib import import_module
from typing import Any


def publish(module: str) -> None:
    """Make the instances of the classes that `module` exports pickle under that module's name.

    Errors need no such help, since `streamscale.errors` is public itself.
    """
    for name, member in vars(sys.modules[module]).items():
        is_ours = isinstance(member, type) and member.__module__.startswith("streamscale.")
        if is_ours and not issubclass(member, BaseException):
            copyreg.pickle(member, partial(_reduce, module, name))


def _reduce(module: str, name: str, instance: object) -> Any:
    """Return pickle's usual recipe for `instance`, with the class replaced by its public name."""
    reduced: Any = instance.__reduce_ex__(2)
    make, arguments, *state = reduced
    if make is not copyreg.__newobj__:  # type: ignore[attr-defined]
        return reduced
    return _new_instance, (module, name, *arguments[1:]), *state


def _new_instance(module: str, name: str, *arguments: object) -> object:
    """Return an empty instance of a public class. Stored pickles call this, so it must stay."""
    cls = getattr(import_module(module), name)
    return cls.__new__(cls, *arguments)


_new_instance.__module__ = "streamscale"
