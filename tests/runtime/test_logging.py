import logging
import subprocess
import sys

import streamscale as ss


def test_jobs_log_their_passes(lake, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "streamscale"):
        scaler = ss.fit(lake, [ss.Robust("x"), ss.Standard("x")])
        scaler.write(lake, tmp_path / "out")
        list(scaler.batches(lake, 300))
    *passes, fitted, _, wrote, fed = caplog.records
    assert len(passes) == fitted.passes == scaler.passes
    assert {(record.files, record.rows) for record in caplog.records} == {(4, 2000)}
    assert wrote.getMessage().startswith("Wrote: files=4 skipped=0 rows=2000 seconds=")
    assert fed.seconds > 0


def test_the_log_is_silent_unless_asked_for(lake, cli):
    program = f"import streamscale as ss; ss.fit({str(lake)!r}, ss.Standard('x'))"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert ran.stdout == ran.stderr == b""
    assert "Fitted: rows=2000 passes=1 files=4" in cli("fit", "lake", "-o", "s", "--verbose")[2]
    assert cli("fit", "lake", "-o", "s")[2] == ""
