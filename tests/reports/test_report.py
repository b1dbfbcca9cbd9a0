import re
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.reports.html import pictures
from streamscale.reports.profiles import profiles
from tests.support import fit, sample

HOSTILE = '<script>alert(1)</script><img src=x onerror="y">{{7*7}}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    frame = sample().with_columns(
        pl.col("city").replace("Oslo", HOSTILE), (pl.col("n") == 9).cast(pl.Int8).alias(HOSTILE)
    )
    scaler = fit(frame, [ss.Robust(HOSTILE), ss.Auto()])
    scaler.report(tmp_path / "page.html")
    for html in ((tmp_path / "page.html").read_text(encoding="utf-8"), scaler._repr_html_()):
        page = Page(html)
        assert not {"script", "img", "link", "iframe"} & set(page.tags)
        assert not {"src", "href", "onerror"} & page.attributes and not re.search(
            r"url\(|@import|https?:", html
        )
        assert page.text.count(HOSTILE) == 3  # The column, its warning and the category.
        assert page.tags.count("svg") == 8
        assert all(
            words in page.text
            for words in ("named like an id", "iqr is zero", "Lima", "2,000 rows")
        )


@pytest.mark.parametrize(
    "steps",
    [
        [ss.Robust("x")],
        [ss.Log("x"), ss.Quantile("x")],
        [ss.Impute("x"), ss.Bins("x"), ss.OneHot("x")],
    ],
    ids=repr,
)
def test_histograms_are_those_of_the_data(steps):
    frame = sample(50_000)
    fitted = ss.fit(frame, steps)._fit
    drawn = pictures(fitted, profiles(fitted.gathered)["x"], bins=10)
    scaled = ss.fit(frame, steps[:2]).transform(frame)
    for histogram, values in ((drawn.before, frame["x"]), (drawn.after, scaled["x"])):
        counts, _ = np.histogram(values, 10, (histogram.low, histogram.high))
        np.testing.assert_allclose(histogram.shares, counts / len(frame), atol=2e-3)


def test_any_column_can_be_drawn(tmp_path):
    frame = pl.DataFrame(
        {
            "one": [1.0] * 3,
            "none": pl.Series([None] * 3, dtype=pl.Float64),
            "vast": [-1e307, 0, 1e307],
            "tiny": [0, 5e-324, 1e-323],
            "v": [[1], [2], None],
            "g": [1, 1, 2],
        },
        strict=False,
    )
    for profile in (False, True):
        fit(
            frame,
            [ss.MaxAbs("one", "none", "vast", "tiny", by="g"), ss.Robust("v", per_element=True)],
            profile=profile,
        ).report(tmp_path / "page.html")
        assert "nan" not in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_notebook_gets_the_first_columns():
    html = ss.fit(np.random.default_rng(0).random((20, 100)))._repr_html_()
    assert Page(html).tags.count("tr") == 31 and "The first 30 are shown" in html
