"""Public classes go by their public names."""

import sys


def publish(module: str) -> None:
    """Pickles then name the module that users import, and so survive any move of the code."""
    for member in vars(sys.modules[module]).values():
        if isinstance(member, type) and member.__module__.startswith("streamscale."):
            member.__module__ = module
