"""`Tokens`, and the steps that make features of lists."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.metrics import roc_auc_score

import streamscale as ss

WORD = r"[^\W_]+"
TEXTS = ["Not good, not BAD!", "", "l'été à Zürich 2024", "one", "Привет, мир", "a_b c-d ... e"]


def reviews(rows=600, seed=0):
    random = np.random.default_rng(seed)
    words = [random.integers(0, 40, random.integers(0, 7)) for _ in range(rows)]
    y = np.array([(each < 8).sum() for each in words]) + random.normal(size=rows)
    return pl.DataFrame(
        {
            "id": np.arange(rows),
            "text": [" ".join(f"w{n}" for n in each) for each in words],
            "y": y + 1e6,
            "kind": np.array(["low", "mid", "high"])[np.digitize(y, [0, 1])],
        }
    ).with_columns(pl.when(pl.col("id") % 17 != n).then(x) for n, x in enumerate(["text", "y"]))


def summaries(rows, taught, y, smooth=10):
    """The three features of `rows`, from the rows `taught`, by plain loops."""
    seen = {}
    for row in taught.iter_rows(named=True):
        for word in (row["text"] or "").split() if y(row) is not None else ():
            seen.setdefault(word, []).append(y(row))
    prior = np.mean([x for each in seen.values() for x in each]) if seen else 0
    gain = {w: sum(x - prior for x in each) / (len(each) + smooth) for w, each in seen.items()}
    gains = [[gain.get(w, 0) for w in (text or "").split()] or [0] for text in rows["text"]]
    return np.array([[sum(g) / len(g) ** 0.5, min(g), max(g)] for g in gains])


@pytest.mark.parametrize("analyzer", ["word", "char"])
@pytest.mark.parametrize("sizes", [(1, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize("lowercase", [True, False])
def test_tokens_are_those_of_scikit_learn(analyzer, sizes, lowercase):
    options = {"analyzer": analyzer, "ngram_range": sizes, "lowercase": lowercase}
    oracle = CountVectorizer(token_pattern=WORD, **options).build_analyzer()
    rows = pl.DataFrame({"t": [*TEXTS, None]})
    made = ss.fit(rows, ss.Tokens(**options)).transform(rows)["t"].to_list()
    assert made == [*map(oracle, TEXTS), None]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("東京へ iPhone", ["東", "京", "へ", "iphone"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("좋은 영화", ["좋은", "영화"]),
        ("so good😀❤️", ["so", "good", "😀", "❤"]),
        ("مرحبا بالعالم", ["مرحبا", "بالعالم"]),
    ],
)
def test_words_in_any_script(text, words):
    rows = pl.DataFrame({"t": [text]})
    assert ss.fit(rows, ss.Tokens()).transform(rows)["t"].to_list() == [words]


@pytest.mark.parametrize("analyzer", ["word", "char"])
def test_a_record_gets_the_tokens_of_a_frame_whatever_its_characters(analyzer):
    random = np.random.default_rng(0)
    points = np.r_[0:0x250, 0x2000:0x2070, 0xE00:0xE60, 0x3000:0x3060, 0x1F600:0x1F610, [32] * 200]
    texts = ["".join(map(chr, random.choice(points, n))) for n in random.integers(0, 400, 1500)]
    rows = pl.DataFrame({"t": texts})
    scaler = ss.fit(rows, ss.Tokens(analyzer=analyzer, ngram_range=(1, 2)))
    assert scaler.transform(rows).to_dicts() == list(map(scaler.transform_row, rows.to_dicts()))


def test_hashed_tokens_make_the_sparse_matrix_of_scikit_learn():
    rows = pl.DataFrame({"t": TEXTS})
    steps = [ss.Tokens("t"), ss.Hash("t", n_buckets=4096), ss.OneHot("t")]
    [made] = ss.fit(rows, steps).batches(rows, 10, format="sparse")
    options = {"binary": True, "norm": None, "alternate_sign": False, "token_pattern": WORD}
    expected = HashingVectorizer(n_features=4096, **options).transform(TEXTS)
    assert_array_equal(made.toarray(), expected.toarray())


def test_frequency_sums_up_the_shares_of_the_elements():
    rows = pl.DataFrame({"tags": [["a", "b"], ["a"], ["a"], [], None]})
    scaler = ss.fit(rows, ss.Frequency("tags"))
    assert scaler.output_columns == ["tags_mean", "tags_min", "tags_max"]
    assert scaler.transform(rows).rows()[::2] == [(0.5, 0.25, 0.75), (0.75,) * 3, (0, 0, 0)]
    assert list(scaler.transform_row({"tags": ["new", "b"]}).values()) == [0.125, 0, 0.25]


@pytest.mark.parametrize(
    ("target", "stem", "y"),
    [("y", "text", lambda row: row["y"]), ("kind", "text_mid", lambda row: row["kind"] == "mid")],
)
def test_target_sums_up_the_means_from_other_folds(target, stem, y):
    rows = reviews()
    scaler = ss.fit(rows, [ss.Tokens("text"), ss.Target("text", target=target, fold_by="id")])
    names = [f"{stem}_{part}" for part in ("sum", "min", "max")]
    served = scaler.transform(rows.drop(target))[names]
    assert_allclose(served, summaries(rows, rows, y), atol=1e-8)

    # Rows of one fold are those that get the same value for the same text.
    probe = scaler.transform(rows.with_columns(text=pl.lit("w1 w20")), training=True)[names[0]]
    trained = scaler.transform(rows)[names]
    assert probe.n_unique() == 5
    for own in (probe == value for value in probe.unique()):
        expected = summaries(rows.filter(own), rows.filter(~own), y)
        assert_allclose(trained.filter(own), expected, atol=1e-8)


def test_words_that_only_one_row_has_tell_nothing_of_its_target():
    y = np.random.default_rng(0).integers(0, 2, 2000)
    rows = pl.DataFrame({"text": [f"a{n} b{n} c{n % 50}" for n in range(2000)], "y": y})
    made = ss.fit(rows, [ss.Tokens("text"), ss.Target("text", target="y")]).transform(rows)
    assert all(abs(roc_auc_score(y, x) - 0.5) < 0.05 for x in made.drop("y"))


def test_fitted_rows_that_lack_their_folds_are_refused():
    rows = reviews().drop("kind")
    scaler = ss.fit(rows, [ss.Tokens("text"), ss.Target("text", target="y")])
    with pytest.raises(ss.DataError, match="lacks 'id'"):
        scaler.transform(rows.drop("id"))


def test_with_a_time_a_row_learns_only_from_earlier_rows():
    rows = reviews().with_columns(day=pl.col("id") // 100, copy="text")
    steps = [ss.Tokens("text", "copy"), ss.Target("text", target="y"), ss.Frequency("copy")]
    scaler = ss.fit(rows, steps, time="day")
    made = scaler.transform(rows)
    for day in range(6):
        today, before = rows.filter(day=day), rows.filter(pl.col("day") < day)
        expected = summaries(today, before, lambda row: row["y"])
        assert_allclose(made.filter(day=day).select("^text_.*$"), expected, atol=1e-8)
        words = " ".join(before["text"].drop_nulls()).split()
        counts = [max(map(words.count, (x or "").split()), default=0) for x in today["text"]]
        assert_allclose(made.filter(day=day)["copy_max"] * len(words), counts)
    assert made.to_dicts() == list(map(scaler.transform_row, rows.to_dicts()))


def test_a_write_in_slices_gives_the_rows_of_a_frame(tmp_path):
    rows = pl.concat([reviews()] * 20).with_columns(pl.col("text") + " and so on" * 3)
    steps = [ss.Tokens("text", analyzer="char", ngram_range=(1, 4)), ss.Target("text", target="y")]
    rows.write_parquet(lake := tmp_path / "in.parquet")
    scaler = ss.fit(lake, steps)
    scaler.write(lake, tmp_path / "out")
    written = pl.read_parquet(tmp_path / "out", hive_partitioning=False)
    assert_frame_equal(written, scaler.transform(rows), check_exact=True)


def test_from_a_recipe_on_the_command_line(cli, tmp_path):
    (rows := reviews()).write_parquet(tmp_path / "in.parquet")
    (tmp_path / "recipe.toml").write_text(
        '[[step]]\nkind = "tokens"\ncolumns = ["text"]\nngram_range = [1, 2]\n'
        '[[step]]\nkind = "target"\ncolumns = ["text"]\ntarget = "y"\n'
    )
    assert cli("scale", "in.parquet", "-o", "out", "--recipe", "recipe.toml", "--save", "s")[0] == 0
    scaler = ss.fit(rows, [ss.Tokens("text", ngram_range=(1, 2)), ss.Target("text", target="y")])
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), scaler.transform(rows))
    assert cli("show", "s")[0] == cli("drift", "s", "in.parquet")[0] == 0


@pytest.mark.parametrize("sizes", [2, (0, 1), (3, 2), (1, 2, 3), (1, 1.5)])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(ss.UsageError, match="ngram_range"):
        ss.Tokens(ngram_range=sizes)
