"""The errors and warnings that streamscale raises."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from inspect import currentframe
from pathlib import Path


class StreamscaleError(Exception):
    """The base of every error. Its message names the file, the column and the remedy."""


class UsageError(StreamscaleError, ValueError):
    """An argument, option or recipe that cannot be honoured."""


class DataError(StreamscaleError, ValueError):
    """Columns or values that do not suit what was asked of them."""


class SourceError(StreamscaleError):
    """Data that cannot be found or read."""


class WriteError(StreamscaleError):
    """A destination that cannot, or must not, be written."""


class SavedFileError(StreamscaleError):
    """A saved scaler that is absent, damaged or from a newer release."""


class ClusterError(StreamscaleError):
    """A dask or Spark cluster that cannot run the job."""


class StreamscaleWarning(UserWarning):
    """The result is as specified, but probably not as intended."""


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    package = str(Path(__file__).parent) + os.sep
    frame, level = currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StreamscaleWarning, stacklevel=level)


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items and count the rest."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, whose plural must take an s."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shown(value: object) -> str:
    """Return a wrong argument for a message: its repr or, if that is long, its type."""
    text = repr(value)
    return text if len(text) <= 200 and "\n" not in text else f"a {type(value).__name__}"


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the near matches of a name or, failing those, the choices."""
    choices = {choice.casefold(): choice for choice in known}
    near = get_close_matches(str(name).casefold()[:200], choices)
    if near:
        return f"Did you mean {listing(choices[match] for match in near)}?"
    return f"Choose from {listing(choices.values(), most=12)}." if choices else "There are none."


def first_line(error: BaseException, most: int = 300) -> str:
    """Return the first line of another library's error."""
    return str(error).strip().partition("\n")[0][:most] or type(error).__name__


class MissingExtraError(StreamscaleError, ImportError):
    """A feature whose optional dependency is not installed."""


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into an error that gives the install command."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {extra!r} extra: pip install 'streamscale[{extra}]' "
            f"or, in a checkout, pip install '.[{extra}]'."
        ) from error
