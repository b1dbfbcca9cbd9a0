"""Fits with a cache."""

import subprocess
import sys
from tempfile import TemporaryDirectory

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import CLEAN_UP, FIGURES, Work, job, parameters
from scripts.benchmarks.jobs.fits import quartiles


def _folder(data: Data) -> str:
    return CLEAN_UP.enter_context(TemporaryDirectory(dir=data.root.parent))


def _robust(data: Data, files: list[str], cache: str) -> Work:
    def work() -> Work:
        scaler = ss.fit(files, ss.Robust(data.columns), cache=cache)
        FIGURES["files read"] = scaler.files_read or 0
        return lambda: quartiles(scaler)

    return work


@job
def standard_cold_cache(data: Data) -> Work:
    cache = _folder(data)
    return lambda: parameters(ss.fit(data.root, ss.Standard(data.columns), cache=cache))


@job
def robust_cold_cache(data: Data) -> Work:
    return _robust(data, data.files, _folder(data))


@job
def robust_slide(data: Data) -> Work:
    """Last night's fit was another process, and had all but the last file."""
    cache, fit = _folder(data), [sys.executable, "-m", "streamscale", "fit", "--quiet"]
    flags = ["--robust", ",".join(data.columns), "--cache", cache, "-o", f"{cache}/scaler"]
    subprocess.run([*fit, *data.files[:-1], *flags], check=True, capture_output=True)
    return _robust(data, data.files, cache)
