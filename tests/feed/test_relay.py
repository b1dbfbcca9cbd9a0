import os
from functools import partial
from itertools import count

import pytest

import streamscale as ss
from streamscale.feed.workers import Relay


def test_a_reader_that_dies_is_not_taken_for_the_end():
    def dying():
        yield 1
        os._exit(9)

    items = Relay(dying)()
    assert next(items) == 1
    with pytest.raises(ss.SourceError, match="status 9"):
        next(items)


def test_leaving_early_ends_the_reader():
    items = Relay(lambda: (os.getpid() for _ in count()))()
    reader = next(items)
    items.close()
    with pytest.raises(ProcessLookupError):
        os.kill(reader, 0)


def test_what_cannot_be_sent_is_refused_when_it_is_called():
    relay = Relay(partial(iter, (row for row in range(3))))
    with pytest.raises(ss.UsageError, match="cannot be sent"):
        next(relay())
