"""Recipes: steps that are written in a TOML file."""

import os
import tomllib
from inspect import Parameter
from pathlib import Path
from typing import Any

from streamscale.base.options import Pattern
from streamscale.errors import UsageError, first_line, suggest
from streamscale.steps import KINDS, Step
from streamscale.steps.derive import Derive
from streamscale.steps.protocol import CUSTOM

LARGEST_RECIPE = 16 * 2**20


def read_recipe(path: str | os.PathLike[str]) -> list[Step]:
    """Return the steps of a TOML file.

    Args:
        path: A file of `[[step]]` tables. Each has a `kind`, perhaps `columns`, and options.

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

    for key in document.keys() - {"step"}:
        raise UsageError(f"The recipe {path} has {key!r}, but holds only [[step]] tables.")
    tables = document.get("step", [])
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not tables or not all(isinstance(t, dict) for t in tables):
        raise UsageError(f"The recipe {path} has no steps. Start each with a line [[step]].")
    steps = []
    for number, table in enumerate(tables, 1):
        try:
            steps.append(_step(table))
        except UsageError as error:
            raise UsageError(f"Step {number} of the recipe {path}: {error}") from error
    return steps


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
            raise UsageError(f"{step.name} has no option {option!r}. {suggest(option, known)}")
    for option, default in step.defaults().items():
        if default is Parameter.empty and option not in table:
            raise UsageError(f"{step.name} needs the option {option!r}.")
    names = [] if columns is None else [columns] if isinstance(columns, str) else columns
    if columns == [] or not isinstance(names, list) or not all(isinstance(n, str) for n in names):
        raise UsageError("columns must list names or patterns. Leave it out to take all that suit.")
    made: Step = step(*map(Pattern, names), **table)
    return made
