"""Real tables with text, amounts and dates as people write them, and a few plain ones.

    python datasets/written.py DIR

That builds those that R packages hold, as `public.py` does. The benchmark reads the rest from the
folder that `--tables` names. Rules are tuned on the half named `tuning` alone, so that the half
named `held-out` can tell how they do on other tables.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import polars as pl

_public = runpy.run_path(str(Path(__file__).with_name("public.py")))
Table = partial(_public["Table"], most_rows=6_000)

_538 = "FiveThirtyEight"

PACKAGED = {
    "tuning/artworks": Table("modeldata/tate_text", "Tate", pl.col("year"), leaks="id"),
    "tuning/food-reviews": Table(
        "modeldata/training_data", "McAuley and Leskovec", pl.col("score") == "great"
    ),
    "tuning/doctor-visits": Table(
        "COUNT/rwm1984", "German Socio-Economic Panel", pl.col("docvis").log1p()
    ),
    "held-out/trump-tweets": Table(
        "dslabs/trump_tweets",
        "Trump Twitter Archive",
        pl.col("retweet_count").log1p(),
        leaks="favorite_count id_str",
    ),
    "held-out/courses": Table(
        "openintro/ucla_f18", "UCLA", pl.col("course_numeric") >= 200, leaks="course_num"
    ),
    "held-out/films": Table(
        "ggplot2movies/movies",
        "IMDb",
        pl.col("rating"),
        leaks="r1 r2 r3 r4 r5 r6 r7 r8 r9 r10",
    ),
    "held-out/crashes": Table(
        "DAAG/nassCDS",
        "US National Highway Traffic Safety Administration",
        pl.col("injSeverity").is_in([3.0, 4.0]),
        leaks="dead weight caseid",
    ),
    "held-out/caravans": Table(
        "ISLR/Caravan", "van der Putten and van Someren", pl.col("Purchase") == "Yes"
    ),
}

# The origin of each is a repository on GitHub and a file in it. The folder has it as `NAME.csv.gz`.
SAVED = {
    "tuning/sms": Table(
        "justmarkham/DAT8: data/sms.tsv", "Almeida and Gómez Hidalgo", pl.col("label") == "spam"
    ),
    "tuning/german-tweets": Table(
        "uds-lsv/GermEval-2018-Data: germeval2018.*.txt",
        "Wiegand, Siegel and Ruppenhofer",
        pl.col("coarse") == "OFFENSE",
        leaks="fine",
    ),
    "tuning/books": Table(
        "zygmuntz/goodbooks-10k: books.csv",
        "Zając, Goodbooks",
        pl.col("average_rating"),
        leaks="ratings_1 ratings_2 ratings_3 ratings_4 ratings_5",
    ),
    "tuning/obama-tweets": Table(
        "fivethirtyeight/data: twitter-ratio/BarackObama.csv",
        _538,
        pl.col("retweets").log1p(),
        leaks="replies favorites",
    ),
    "tuning/used-cars": Table(
        "chloerisk/STAT3340: Car details v3.csv", "CarDekho", pl.col("selling_price").log()
    ),
    "tuning/donations": Table(
        "fivethirtyeight/data: sports-political-donations/sports-political-donations.csv",
        _538,
        pl.col("Party") == "Republican",
    ),
    "tuning/polls": Table(
        "fivethirtyeight/data: pollster-ratings/2021/raw-polls.csv",
        _538,
        pl.col("error"),
        leaks="cand1_actual cand2_actual margin_actual bias rightcall advancedplusminus comment",
    ),
    "tuning/bikes": Table(
        "justmarkham/DAT8: data/bikeshare.csv",
        "Fanaee-T and Gama",
        pl.col("count"),
        leaks="casual registered",
    ),
    "held-out/thai-messages": Table(
        "PyThaiNLP/wisesight-sentiment: pos.txt, neg.txt",
        "Wisesight",
        pl.col("sentiment") == "pos",
    ),
    "held-out/korean-comments": Table(
        "kocohub/korean-hate-speech: labeled/train.tsv",
        "Moon, Cho and Lee",
        pl.col("hate") != "none",
        leaks="bias contain_gender_bias",
    ),
    "held-out/offensive-tweets": Table(
        "t-davidson/hate-speech-and-offensive-language: data/labeled_data.csv",
        "Davidson, Warmsley, Macy and Weber",
        pl.col("class") != 2,
        leaks="count hate_speech offensive_language neither",
    ),
    "held-out/homes": Table(
        "5Sourav5/House-price-predictions: Bengaluru_House_Data.csv",
        "Bengaluru listings, on Kaggle",
        pl.col("price").log(),
    ),
    "held-out/apps": Table(
        "08carol/mlgoogleplay: googleplaystore.csv",
        "Gupta, Google Play",
        # One row has slipped by a column, and is rated 19.
        pl.when(pl.col("Rating") <= 5).then("Rating"),
    ),
    "held-out/characters": Table(
        "fivethirtyeight/data: comic-characters/marvel-wikia-data.csv",
        _538,
        pl.col("ALIGN") == "Bad Characters",
    ),
}


def build(root: Path) -> None:
    _public["build"](root, PACKAGED)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
