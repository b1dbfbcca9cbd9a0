"""Recipes: the steps and the options of a fit, written in a TOML file."""

import os
import tomllib
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

from streamscale.base.options import Pattern, flag
from streamscale.errors import UsageError, first_line, suggest
from streamscale.fitting.options import FitOptions
from streamscale.scaler import fit, load
from streamscale.steps import KINDS, Step
from streamscale.steps.derive import Derive
from streamscale.steps.protocol import CUSTOM

LARGEST_RECIPE = 16 * 2**20


def read_recipe(path: str | os.PathLike[str]) -> list[Any]:
    """Return the steps of a TOML file, for `fit`. Its `[fit]` table, if any, is the last item.

    Args:
        path: A file of `[[step]]` tables. Each has a `kind`, perhaps `columns`, and options.
            A `[fit]` table may hold keyword arguments of `fit`, which those of a call override.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "steps.toml")
    ...     _ = path.write_text("step = [{kind = 'robust', columns = ['fare']}]")
    ...     read_recipe(path)
    [Robust('fare')]
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(LARGEST_RECIPE + 1)
        if len(content) > LARGEST_RECIPE:
            raise ValueError(f"it is larger than {LARGEST_RECIPE >> 20} MiB")
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UsageError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"The recipe {path} cannot be read: {first_line(error)}.") from error

    for key in document.keys() - {"step", "fit"}:
        raise UsageError(
            f"The recipe {path} has {key!r}, but holds only [[step]] tables and a [fit] table."
        )
    tables = document.get("step", [])
    tables = [tables] if isinstance(tables, dict) else tables
    are_tables = isinstance(tables, list) and all(isinstance(t, dict) for t in tables)
    if not are_tables or not (tables or document.get("fit")):
        raise UsageError(f"The recipe {path} has no steps. Start each with a line [[step]].")
    steps: list[Any] = []
    for number, table in enumerate(tables, 1):
        try:
            steps.append(_step(table))
        except UsageError as error:
            raise UsageError(f"Step {number} of the recipe {path}: {error}") from error
    try:
        options = _options(document.get("fit", {}), Path(path).expanduser().parent)
    except UsageError as error:
        raise UsageError(f"The [fit] table of the recipe {path}: {error}") from error
    return [*steps, FitOptions(options)] if options else steps


def _options(table: object, folder: Path) -> dict[str, Any]:
    """Return the arguments of `fit`. Paths count from the recipe's own folder."""
    if not isinstance(table, dict):
        raise UsageError("there can be only one. Start it with a line [fit].")
    known = [x.name for x in signature(fit).parameters.values() if x.kind is x.KEYWORD_ONLY]
    options = {name.replace("-", "_"): value for name, value in table.items()}
    for name, value in options.items():
        if name not in known:
            raise UsageError(f"fit has no option {name!r}. {suggest(name, known)}")
        if name in ("exact", "profile", "progress"):
            flag(name, value)
        elif name == "exclude":
            options[name] = _patterns(name, value)
        elif name in ("cache", "keep_codes"):
            if not isinstance(value, str):
                raise UsageError(f"{name} must be a path, in quotes.")
            options[name] = value if "://" in value else folder / Path(value).expanduser()
    if "keep_codes" in options:
        storage_options = options.get("storage_options")
        options["keep_codes"] = load(options["keep_codes"], storage_options=storage_options)
    return options


def _patterns(option: str, value: object) -> list[Pattern]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{option} must list names or patterns.")
    return list(map(Pattern, names))


def _step(table: dict[str, Any]) -> Step:
    if "kind" not in table:
        raise UsageError(f"it has no kind. {suggest('', KINDS)}")
    kind, columns = table.pop("kind"), table.pop("columns", None)
    # `one-hot` and `OneHot` are how the command line and Python spell `one_hot`.
    kinds = CUSTOM | KINDS
    spellings = {name.lower().replace("_", ""): step for name, step in kinds.items()}
    step = spellings.get(str(kind).strip().lower().replace("-", "").replace("_", ""))
    if step is None:
        raise UsageError(f"the kind {kind!r} is not known. {suggest(kind, KINDS)}")
    if step is Derive and isinstance(table.get("expressions"), dict):
        table.update(table.pop("expressions"))  # There a column may be called `kind`, too.
    known = [*step.defaults(), "columns"]
    for option in table:
        if option not in known and step is not Derive:
            if option in signature(fit).parameters:
                raise UsageError(f"{step.name} has no option {option!r}. Put it under [fit].")
            raise UsageError(f"{step.name} has no option {option!r}. {suggest(option, known)}")
    for option, default in step.defaults().items():
        if default is Parameter.empty and option not in table:
            raise UsageError(f"{step.name} needs the option {option!r}.")
    if columns == []:
        raise UsageError("columns must list names or patterns. Leave it out to take all that suit.")
    made: Step = step(*_patterns("columns", [] if columns is None else columns), **table)
    return made
