"""CSV and TSV files, as people save them."""

from streamscale.io.csv.options import CsvOptions, CsvSource, csv
from streamscale.io.csv.read import Csv
from streamscale.io.csv.types import settle_types

__all__ = ["Csv", "CsvOptions", "CsvSource", "csv", "settle_types"]
