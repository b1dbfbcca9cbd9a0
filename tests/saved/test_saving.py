"""No save undoes another job's update, or leaves a file that would not load."""

from dataclasses import replace

import pytest

import streamscale as ss
from streamscale.base.storage import Location
from streamscale.io.claims import claiming
from tests.support import contents, put, sample

FIRST, OTHER = (ss.fit(sample(rows), ss.Standard(["x", "n"])) for rows in (100, 7))
GROWTHS = {
    "update": lambda scaler: scaler.update(sample(7)),
    "merge": lambda scaler: scaler.merge(OTHER),
    "merge into another": OTHER.merge,
    "update and select": lambda scaler: scaler.update(sample(7)).select("x").drop(),
}


@pytest.fixture(params=["local", "s3"])
def file(request, tmp_path):
    """The arguments of `save` and `load` for a file that holds `FIRST`."""
    where = {"path": tmp_path / "a.scaler"}
    if request.param == "s3":
        url, options = request.getfixturevalue("bucket")[0], request.getfixturevalue("s3_options")
        where = {"path": f"{url}/a.scaler", "storage_options": options}
    FIRST.save(**where)
    return where


@pytest.mark.parametrize("grow", GROWTHS.values(), ids=GROWTHS)
def test_the_later_of_two_overlapping_updates_fails(file, grow):
    slow = grow(ss.load(**file))
    ss.load(**file).update(sample(20)).save(**file)
    with pytest.raises(ss.WriteError, match=r"a\.scaler has changed since it was loaded"):
        slow.save(**file)
    grow(ss.load(**file)).save(**file)
    assert ss.load(**file).rows == 127


def test_one_program_may_save_again_and_roll_back(file):
    scaler = first = ss.load(**file)
    for _ in range(2):
        scaler = scaler.update(sample(5))
        scaler.save(**file)
    first.update(sample(3)).save(**file)
    OTHER.save(**file)
    first.save(**file)
    first.update(sample(1)).save(**file)
    assert ss.load(**file).rows == 101


def test_the_comparison_and_the_save_are_one_step(tmp_path):
    FIRST.save(path := tmp_path / "a.scaler")
    (link := tmp_path / "link").symlink_to(path)
    with claiming(Location.of(link)), pytest.raises(ss.WriteError, match="Another job"):
        ss.load(path).update(sample(5)).save(link)


@pytest.mark.parametrize("command", ["update a new.parquet", "merge b a -o a"])
def test_a_command_does_not_undo_an_update_made_while_it_ran(cli, tmp_path, monkeypatch, command):
    FIRST.save(tmp_path / "a")
    OTHER.save(tmp_path / "b")
    put(tmp_path / "new.parquet", sample(7))
    save = ss.Scaler.save

    def overtaken(scaler, path, **options):
        save(ss.load(path).update(sample(20)), path)
        save(scaler, path, **options)

    monkeypatch.setattr(ss.Scaler, "save", overtaken)
    status, _, errors = cli(*command.split())
    assert (status, ss.load(tmp_path / "a").rows) == (1, 120) and "has changed" in errors


@pytest.mark.parametrize("fault", [{"rows": 0}, {"passes": 1.5}])
def test_a_scaler_that_would_not_load_is_not_saved(tmp_path, fault):
    FIRST.save(tmp_path / "a")
    before = contents(tmp_path)
    with pytest.raises(ss.WriteError, match="would not load again"):
        ss.Scaler(replace(FIRST._fit, **fault)).save(tmp_path / "a")
    assert contents(tmp_path) == before


def test_a_new_file_is_checked_too(tmp_path):
    with pytest.raises(ss.WriteError, match="would not load again"):
        ss.Scaler(replace(FIRST._fit, rows=0)).save(tmp_path / "a")
