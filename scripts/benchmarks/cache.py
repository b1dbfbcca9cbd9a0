"""Put a data set in the page cache, or take it out. The arguments are the data, and fill or drop.

This comes before every run, since a write or an idle minute may evict files.
"""

import os
import shutil
import sys

from scripts.benchmarks.data import DATA

if __name__ == "__main__":
    with open(os.devnull, "wb") as nowhere:
        for path in DATA[sys.argv[1]].files:
            with open(path, "rb") as file:
                if sys.argv[2] == "drop":
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                else:
                    shutil.copyfileobj(file, nowhere, 1 << 20)
