"""Python's own tools find every public class: `inspect`, `pickle`, `copy` and tracebacks."""

import copy
import inspect
import pickle
import pickletools
import traceback

import pytest

import streamscale as ss
from streamscale import accumulators, extend

CLASSES = [
    member
    for module in (ss, accumulators, extend)
    for name in module.__all__
    if isinstance(member := getattr(module, name), type)
]


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_the_source_of_a_public_class_is_found(cls):
    assert f"class {cls.__name__}" in inspect.getsource(cls)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize(
    ("value", "module"),
    [
        (ss.Standard("a", by="b"), "streamscale"),
        (ss.Cross("a", "b", name="c"), "streamscale"),
        (accumulators.Extrema.of([1, 2]), "streamscale.accumulators"),
        (extend.Block("x_"), "streamscale.extend"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_pickle_names_only_public_modules(value, module, protocol):
    stored = pickle.dumps(value, protocol)
    words = (text.split()[0] for _, text, _ in pickletools.genops(stored) if isinstance(text, str))
    assert {word for word in words if word.startswith("streamscale")} == {"streamscale", module}
    for again in pickle.loads(stored), copy.copy(value), copy.deepcopy(value):
        assert type(again) is type(value) and repr(again) == repr(value)


def test_a_traceback_shows_a_short_name():
    lines = traceback.format_exception_only(ss.DataError("Bad."))
    assert lines == ["streamscale.errors.DataError: Bad.\n"]
