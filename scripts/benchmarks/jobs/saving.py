"""A scaler of thousands of columns: its fit, and what it takes to keep it."""

from typing import Any

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import FOLDER, Data
from scripts.benchmarks.jobs.base import CLEAN_UP, FIGURES, Work, job

SAVED = FOLDER / "saving.scaler"


def _answer(scaler: ss.Scaler) -> Any:
    return [len(scaler.output_columns), *scaler.params.select(pl.sum("center", "scale")).row(0)]


def _fitted(data: Data, *, is_saved: bool) -> ss.Scaler:
    SAVED.unlink(missing_ok=True)
    CLEAN_UP.callback(SAVED.unlink)
    scaler = ss.fit(data.root)
    if is_saved:
        scaler.save(SAVED)
    return scaler


def _saving(scaler: ss.Scaler) -> Work:
    def work() -> Work:
        scaler.save(SAVED)
        FIGURES["MB written"] = SAVED.stat().st_size / 1e6
        return lambda: _answer(ss.load(SAVED))

    return work


@job
def fit_auto(data: Data) -> Work:
    def work() -> Work:
        scaler = ss.fit(data.root)
        return lambda: _answer(scaler)

    return work


@job
def save(data: Data) -> Work:
    return _saving(_fitted(data, is_saved=False))


@job
def save_over(data: Data) -> Work:
    """Before it replaces a file, a save checks that its own bytes would load."""
    return _saving(_fitted(data, is_saved=True))


@job
def load(data: Data) -> Work:
    _fitted(data, is_saved=True)

    def work() -> Work:
        scaler = ss.load(SAVED)
        return lambda: _answer(scaler)

    return work
