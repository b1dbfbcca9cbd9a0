"""The data sets that the benchmark reads, built on first use."""

import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace


def _dataset(name: str) -> SimpleNamespace:
    """Load one of `datasets/` by its path, since Hugging Face's package hides that name."""
    return SimpleNamespace(**runpy.run_path(f"{Path(__file__).parents[2]}/datasets/{name}.py"))


arrays, daily, public, synthetic, timed, written = map(
    _dataset, ("arrays", "daily", "public", "synthetic", "timed", "written")
)

FOLDER = Path("build/benchmark")


@dataclass(frozen=True)
class Data:
    name: str
    build: Callable[[Path], None]
    columns: list[str]

    @property
    def root(self) -> Path:
        return FOLDER / self.name

    @property
    def scaler(self) -> Path:
        """Where a standard scaler for it is saved."""
        return self.root.with_suffix(".scaler")

    @property
    def files(self) -> list[str]:
        patterns = "**/*.parquet", "*.csv*", "*.npy", "*.zarr/x/*"
        return sorted(str(file) for pattern in patterns for file in self.root.glob(pattern))

    @property
    def any_file(self) -> str:
        return str(next(chain(self.root.glob("**/*.parquet"), self.root.glob("*.csv*"))))


def _lineitem(root: Path) -> None:
    options = ["--tables=lineitem", "--scale-factor=3", "--parts=6", f"--output-dir={root}"]
    subprocess.run(["tpchgen-cli", "parquet", *options], check=True, capture_output=True)


_FEATURES = synthetic.FEATURES
DATA = {
    data.name: data
    for data in [
        Data("lake", synthetic.lake, _FEATURES),
        Data("small", lambda root: synthetic.lake(root, files=4), _FEATURES),
        Data("large", lambda root: synthetic.lake(root, files=200), _FEATURES),
        Data("year", lambda root: synthetic.lake(root, 365, rows=55_000, files_a_day=1), _FEATURES),
        Data("tpch", _lineitem, ["l_quantity", "l_extendedprice", "l_discount", "l_tax"]),
        Data("one-group", synthetic.one_row_group, _FEATURES),
        Data("wide", synthetic.wide, [f"c{number}" for number in range(2_000)]),
        Data("factors", synthetic.factors, [f"c{number}" for number in range(20)]),
        Data(
            "factors-300",
            partial(synthetic.factors, columns=300, rows=10_000),
            [f"c{number}" for number in range(300)],
        ),
        Data("tiny-files", lambda root: synthetic.lake(root, files=2_000, rows=100), _FEATURES),
        Data("csv-file", lambda root: synthetic.csv_files(root, files=1), _FEATURES),
        Data("csv-files", lambda root: synthetic.csv_files(root, files=60), _FEATURES),
        Data("csv-gzip", synthetic.packed_csv, _FEATURES),
        Data("keyed", synthetic.keyed, _FEATURES),
        Data("stores", synthetic.stores, _FEATURES[:3]),
        Data("clicks", synthetic.clicks, synthetic.COUNTS),
        Data("visits", synthetic.visits, _FEATURES[:3]),
        Data("payments", synthetic.payments, []),
        Data("payments-hot", partial(synthetic.payments, hot_share=0.5), []),
        Data("payments-unordered", partial(synthetic.payments, is_ordered=False), []),
        Data("payments-tenfold", partial(synthetic.payments, files=200), []),
        Data("survey", synthetic.survey, ["c0"]),
        *(
            Data(f"{build.__name__}{suffix}", partial(build, channel=channel, times=times), [])
            for build in (arrays.images, arrays.grids)
            for suffix, channel, times in (("", 1, 1), ("-last", 3, 1), ("-tenfold", 1, 10))
        ),
        Data("texts", synthetic.texts, []),
        Data("texts-tenfold", lambda root: synthetic.texts(root, files=40), []),
        Data("public", public.build, []),
        Data("timed", timed.build, []),
        Data("daily", daily.build, []),
        Data("written", written.build, []),
        Data("pieces-10000", lambda root: synthetic.crumbs(root, 10_000), ["x"]),
        Data("pieces-100000", lambda root: synthetic.crumbs(root, 100_000), ["x"]),
    ]
}

if __name__ == "__main__":
    wanted = DATA[sys.argv[1]]
    if not wanted.root.exists():
        unfinished = wanted.root.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        wanted.build(unfinished)
        unfinished.rename(wanted.root)
