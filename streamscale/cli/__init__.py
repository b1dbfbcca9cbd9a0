"""The command line: one message and an exit status for every outcome."""

import os
import sys
import warnings
from collections.abc import Sequence

from cyclopts import CycloptsError

from streamscale.cli.commands import app
from streamscale.cli.display import tell
from streamscale.cli.flags import FlagError, missing_commas, with_pipes
from streamscale.errors import StreamscaleError, StreamscaleWarning

FAILED, WRONG_USAGE, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = with_pipes(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("always", StreamscaleWarning)
        warnings.showwarning = lambda message, *_, **__: tell("warning", str(message))
        try:
            status: int | None = app(arguments, print_error=False, exit_on_error=False)
            sys.stdout.flush()
        except (CycloptsError, FlagError) as error:
            tell("error", f"{error} See streamscale --help.")
            return WRONG_USAGE
        except StreamscaleError as error:
            # Polars appends the expression in which an error of ours was raised.
            message = str(error).partition("\n\n")[0]
            notes = [*getattr(error, "__notes__", []), *missing_commas(arguments)]
            tell("error", " ".join([message, *notes]))
            return FAILED
        except KeyboardInterrupt:
            tell("error", "Interrupted.")
            return INTERRUPTED
        except MemoryError:
            tell("error", "Out of memory. Give a smaller --memory, or fewer --threads.")
            return FAILED
        except BrokenPipeError:  # The reader has gone, as `head` does. Python would flush again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return FAILED
    return status or 0
