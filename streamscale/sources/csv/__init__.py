"""CSV and TSV files, as people save them."""

from streamscale.sources.csv.options import CsvOptions, CsvSource, csv
from streamscale.sources.csv.reader import Csv
from streamscale.sources.csv.types import settle_types

__all__ = ["Csv", "CsvOptions", "CsvSource", "csv", "settle_types"]
