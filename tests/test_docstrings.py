"""Every public class, function and method of `Scaler` names its arguments and has an example.

The examples run as doctests.
"""

import inspect
import re

import pytest

import streamscale as ss


def is_called_by_users(member):
    """Errors are caught, and never built, so they need only a docstring."""
    return not (isinstance(member, type) and issubclass(member, BaseException))


PUBLIC = {name: member for name in ss.__all__ if callable(member := getattr(ss, name))} | {
    f"Scaler.{name}": member
    for name, member in vars(ss.Scaler).items()
    if inspect.isfunction(member) and not name.startswith("_")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_lists_its_arguments_and_has_an_example(name):
    member = PUBLIC[name]
    text = member.__doc__
    assert text, "It has no docstring."
    if not is_called_by_users(member):
        return
    assert ">>> " in text, "It has no example."
    if member is not ss.Scaler:  # Only `fit` and `load` make one.
        arguments = inspect.signature(member).parameters.keys() - {"self"}
        if member is ss.Derive:  # It takes columns only to explain that it needs none.
            arguments.remove("columns")
        labels = re.findall(r"(?m)^ +([\w*, ]+):", text.partition("Args:")[2])
        assert arguments - set(re.findall(r"\w+", " ".join(labels))) == set()
