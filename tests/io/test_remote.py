import io
import shutil
import traceback
import zipfile

import numpy as np
import polars as pl
import pytest
from s3fs.core import S3File

import streamscale as ss
from streamscale.base.storage import Location
from tests.support import public_data, put, read

STEPS = [ss.Standard("x"), ss.Robust("heavy"), ss.OneHot("city")]


def test_fit_save_load_and_write_on_s3(lake, bucket, s3_options, tmp_path):
    url, fs = bucket
    fs.put(str(lake), f"{url}/lake", recursive=True)
    remote, local = {"storage_options": s3_options}, ss.fit(lake, STEPS)
    assert ss.fit(f"{url}/lake/day=*/*.parquet", STEPS, **remote).params.equals(local.params)
    ss.fit(f"{url}/lake", STEPS, **remote).save(f"{url}/a.scaler", **remote)
    scaler = ss.load(f"{url}/a.scaler", **remote)
    with zipfile.ZipFile(io.BytesIO(fs.cat_file(f"{url}/a.scaler"))) as archive:
        assert not any(
            secret.encode() in archive.read(name)
            for name in archive.namelist()
            for secret in s3_options.values()
        )

    assert scaler.write(f"{url}/lake", f"{url}/out", **remote).files == 4
    assert read(f"{url}/out", **remote).equals(local.transform(lake).collect())
    with pytest.raises(ss.WriteError, match="already exists"):
        scaler.write(lake, f"{url}/out", **remote)
    fs.rm_file(f"{url}/out/day=02/part.parquet")
    assert scaler.write(f"{url}/lake", f"{url}/out", mode="resume", **remote).skipped == 3
    scaler.write(f"{url}/lake", f"{url}/out", where="day = 1", mode="overwrite", **remote)
    assert [path.partition("/")[2] for path in fs.find(url) if "/lake/" not in path] == [
        "a.scaler",
        "out/_SUCCESS",
        "out/day=01/part.parquet",
    ]


def test_a_failed_upload_leaves_nothing_visible(lake, bucket, s3_options):
    url, fs = bucket
    strict = ss.fit(pl.DataFrame({"city": ["Rome"]}), ss.OneHot(unknown="error"))
    with pytest.raises(ss.DataError, match="never saw"):
        strict.write(lake, f"{url}/out", storage_options=s3_options)
    assert fs.find(url) == []


def test_only_the_needed_columns_are_fetched(bucket, s3_options, tmp_path, monkeypatch):
    url, fs = bucket
    path = put(tmp_path / "a.parquet", pl.DataFrame(np.random.default_rng(0).random((50_000, 20))))
    fs.put(str(path), f"{url}/a.parquet")
    fetched, fetch = [], S3File._fetch_range
    monkeypatch.setattr(
        S3File,
        "_fetch_range",
        lambda file, start, end: fetched.append(end - start) or fetch(file, start, end),
    )
    ss.fit(f"{url}/a.parquet", ss.Standard("column_3", "column_11"), storage_options=s3_options)
    assert 0.09 < sum(fetched) / path.stat().st_size < 0.13


def test_csv_and_delta_on_s3(bucket, s3_options, tmp_path):
    url, fs = bucket
    fs.pipe(f"{url}/a.csv", b"x;y\n1,5;2\n")
    assert read(f"{url}/a.csv", storage_options=s3_options).rows() == [(1.5, 2)]
    fs.put(
        str(shutil.copytree(public_data("delta/removed-file"), tmp_path / "t")),
        f"{url}/t",
        recursive=True,
    )
    assert len(read(f"{url}/t", storage_options=s3_options)) == 4


def test_the_first_bytes_of_an_object_are_its_first(bucket, s3_options):
    url, fs = bucket
    fs.pipe(f"{url}/a", b"0123456789")
    place = Location.of(f"{url}/a", s3_options)
    assert (place.head(4), place.head(99)) == (b"0123", b"0123456789")


def test_credentials_reach_no_message(bucket, s3_options, monkeypatch):
    url, fs = bucket
    fs.pipe(f"{url}/a.parquet", b"PAR1 cut off")

    def leak(*_):
        raise PermissionError(f"bad signature for {s3_options['key']}:{s3_options['secret']}")

    monkeypatch.setattr(S3File, "_fetch_range", leak)
    with pytest.raises(ss.SourceError, match="bad signature") as caught:
        ss.fit(f"{url}/a.parquet", storage_options=s3_options)
    shown = "".join(traceback.format_exception(caught.value))
    assert s3_options["key"] not in shown and s3_options["secret"] not in shown
    with pytest.raises(ss.SourceError) as caught:
        ss.fit("memory://user:hunter2@host/absent.parquet?sig=hunter2")
    assert "hunter2" not in str(caught.value)


def test_other_filesystems(lake, tmp_path):
    url = f"memory://{tmp_path.name}"
    scaler = ss.fit(f"file://{lake}", STEPS)
    scaler.save(f"{url}/a.scaler")
    for mode in ("error", "overwrite"):
        ss.load(f"{url}/a.scaler").write(lake, f"{url}/out", mode=mode)
    assert read(f"{url}/out").equals(scaler.transform(lake).collect())
    with pytest.raises(ss.UsageError, match="nonesuch"):
        ss.fit("nonesuch://lake")


def test_options_may_have_the_names_of_deltalake(lake, bucket, s3_options):
    names = {"key": "AWS_ACCESS_KEY_ID", "secret": "aws_secret_access_key"}
    options = {names.get(name, "AWS_ENDPOINT_URL"): value for name, value in s3_options.items()}
    options |= {"AWS_REGION": "us-east-1", "AWS_S3_ALLOW_UNSAFE_RENAME": "true"}
    scaler = ss.fit(lake, ss.Standard("x"))
    for dest in (f"{bucket[0]}/plain", ss.delta(f"{bucket[0]}/delta")):
        scaler.write(lake, dest, storage_options=options)
        assert read(dest, storage_options=options).equals(scaler.transform(lake).collect())
    with pytest.raises(ss.UsageError, match="Did you mean 'AWS_REGION'"):
        ss.fit(bucket[0], storage_options=options | {"AWS_REGOIN": "us-east-1"})
