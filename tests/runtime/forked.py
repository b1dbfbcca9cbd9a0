"""Programs that fork, which `test_forks.py` runs each in a process of its own."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import streamscale as ss

REFUSAL = "forked after Polars had run.*spawn"


def in_fork(function, *arguments):
    """A hang ends the child, and shows where it was."""
    if not (child := os.fork()):
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(90)
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def _cases():
    from tests.backends.cases import CHAINS, column
    from tests.extend.test_every_step import DATED, STEPS, data_for

    yield from ((data_for(steps), steps) for steps, _ in STEPS)
    yield DATED, ss.Auto(model="embedding", target="a")
    random = np.random.default_rng(0)
    kinds = ("real", "whole", "single", "tiny", "text")
    mixed = pl.DataFrame({kind: column(kind, random, 300, is_new=False) for kind in kinds})
    mixed = mixed.with_columns(k=random.choice(["a", "b"], 300), j=random.integers(0, 3, 300))
    mixed = mixed.with_columns(pl.col("text").alias("class"), amount="whole")  # The targets.
    yield from ((mixed, chain(kind, ["k", "j"])) for kind, chain in CHAINS)
    odd = pl.select(n=pl.int_range(300_000)).with_columns(
        word=pl.format("w{}", "n"),
        tenth=pl.col("n") / 10,
        money=(pl.col("n") % 3).cast(pl.Decimal(9, 2)),
        size=pl.format("s{}", pl.col("n") % 2).cast(pl.Enum(["s0", "s1"])),
        at=(pl.col("n") * 10**10).cast(pl.Datetime("us", "Australia/Lord_Howe")),
    )
    yield odd, [ss.Ordinal("word", "tenth"), ss.Standard("n", by="word")]
    few = odd.head(50)
    yield few, [ss.Missing("money", "at", values=[1, datetime(1970, 1, 1, 10)]), ss.Dates("at")]
    yield few, [ss.OneHot("money", "size", "at"), ss.Clip("n", by="tenth")]
    yield few, ss.Derive(hour='EXTRACT(HOUR FROM "at")', big="size = 's1' AND money > 0")


def _records(frame):
    records = frame.head(12).to_dicts()
    numpy = {name: np.array(x)[()] for name, x in records[0].items() if type(x) in (int, float)}
    return [*records, records[0] | numpy]


def every_step(folder):
    cases = []
    for frame, steps in _cases():
        scaler, records = ss.fit(frame, steps), _records(frame)
        unused = [pickle.loads(pickle.dumps(scaler)), ss.fit(frame, steps)]
        rows = frame[[*range(12), 0]]
        expected = [scaler.transform_row(record) for record in records]
        made = scaler.transform(rows)
        is_matrix = all(made[name].dtype.is_numeric() for name in scaler.output_columns)
        matrix = scaler.to_matrix(rows) if is_matrix else None
        cases += [(steps, one, records, expected, matrix) for one in (*unused, scaler)]

    def serve():
        for steps, scaler, records, expected, matrix in cases:
            assert repr(list(map(scaler.transform_row, records))) == repr(expected), steps
            if matrix is not None:
                assert_array_equal(scaler.to_matrix(records), matrix, str(steps))
                assert_array_equal(scaler.to_matrix(records[0]), matrix[:1], str(steps))

    in_fork(serve)


def expressions(folder):
    frame = pl.DataFrame({"word": ["7", "8"], "at": [datetime(2024, 1, 1, tzinfo=UTC)] * 2})
    scaler = ss.fit(frame, ss.Derive(number="CAST(word AS INT)"))

    def number(word):
        return scaler.transform_row({"word": str(word)})["number"]

    def serve(may_fork):
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(number, range(40))) == list(range(40))
        with pytest.raises(ss.DataError, match="cannot make INT of 'x'"):
            number("x")
        if may_fork:
            in_fork(serve, False)
        assert number(Decimal(5)) == 5

    in_fork(serve, True)


def refusals(folder):
    from streamscale.sklearn import Transformer

    frame = pl.DataFrame({"x": [1.0, 2.0, 4.0], "word": ["a", "b", "a"]})
    frame.write_parquet(lake := f"{folder}/lake.parquet")
    scaler = ss.fit(lake, [ss.Standard("x"), ss.OneHot("word")])
    scaler.save(path := f"{folder}/saved")
    pickled, pandas = pickle.dumps(scaler), frame.to_pandas()
    waiting, begun = scaler.batches(lake, 1), scaler.batches(lake, 1)
    next(begun)
    sparse = Transformer.from_scaler(scaler, sparse_output=True)
    calls = [
        lambda: ss.fit(frame, [ss.Missing(values=[1]), ss.OneHot("word", categories=["a", None])]),
        lambda: ss.fit(frame, [ss.Impute("x", strategy="constant", value=1), ss.Derive(y="x > 1")]),
        lambda: ss.load(path),
        lambda: ss.scan(lake),
        lambda: pickle.dumps(scaler),
        lambda: pickle.loads(pickled).transform_row({"x": 1, "word": "a"}),
        lambda: next(waiting),
        lambda: next(begun),
        lambda: scaler.params,
        lambda: scaler.categories("word"),
        lambda: scaler.batches(lake, 2),
        lambda: scaler.write(lake, f"{folder}/out"),
        lambda: scaler.select("x"),
        lambda: scaler.drop("x"),
        lambda: scaler.merge(scaler),
        lambda: scaler.report(f"{folder}/report.html"),
        lambda: scaler.save(f"{folder}/other"),
        lambda: scaler.to_sql("t"),
        scaler.to_onnx,
        lambda: Transformer(ss.Target("word", target="y")).fit(pandas, [0, 1, 0]),
        lambda: Transformer().fit(np.eye(3), sample_weight=[1, 2, 3]),
        lambda: Transformer.from_scaler(scaler).transform(pandas),
        lambda: sparse.transform(pandas),
    ]
    for name in ("transform", "inverse_transform", "to_matrix", "update", "drift"):
        calls.append(lambda name=name: getattr(scaler, name)(frame))

    def refuse():
        for call in calls:
            with pytest.raises(ss.UsageError, match=REFUSAL):
                call()
        assert (scaler.rows, scaler.output_columns[0]) == (3, "x")

    in_fork(refuse)
    assert sorted(os.listdir(folder)) == ["lake.parquet", "saved"]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        task = pool.apply_async(scaler.transform_row, [{"x": 1, "word": "a"}])
        with pytest.raises(ss.UsageError, match=REFUSAL):
            task.get(60)


def before_polars_has_run(folder):
    def fit():
        return ss.fit(pl.DataFrame({"word": ["a", "b"]}), ss.OneHot())

    def work(is_polars_first):
        if is_polars_first:
            pl.select(pl.int_range(9).sum())
        assert fit().transform(pl.DataFrame({"word": ["b"]})).rows() == [(0, 1)]
        in_fork(pytest.raises, ss.UsageError, fit)

    in_fork(work, False)
    in_fork(work, True)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
