"""One set of credentials serves lakes and tables, on an S3 server that checks signatures."""

import json
import os
import pickle
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from uuid import uuid4

import pytest
from s3fs import S3FileSystem

import streamscale as ss
from streamscale.base.storage import Location
from streamscale.io.writer.table import TableSink
from tests.io.tables.support import SCALER, Iceberg, add_day, rows
from tests.support import read

ROLE = "arn:aws:iam::000000000000:role/writer"
OWNER, GUEST = ({"key": name.upper(), "secret": f"{name}-secret"} for name in ("owner", "guest"))


def policy(effect, action, **more):
    return {"Version": "2012-10-17", "Statement": [{"Effect": effect, "Action": [action], **more}]}


def identity(name, keys, **rights):
    pair = {"accessKey": keys["key"], "secretKey": keys["secret"]}
    return {"name": name, "credentials": [pair], **rights}


# The guest may use the bucket `logs`, but those named `data-...` only by assuming the role.
SETTINGS = {
    "identities": [
        identity("owner", OWNER, actions=["Admin"]),
        identity("guest", GUEST, policyNames=["all", "no-data"]),
    ],
}
ROLES = {
    "sts": {
        "tokenDuration": "1h",
        "maxSessionLength": "12h",
        "issuer": "test",
        "signingKey": "a" * 44,
    },
    "policy": {"defaultEffect": "Deny"},
    "policies": [
        {"name": "all", "document": policy("Allow", "*", Resource=["*"])},
        {"name": "no-data", "document": policy("Deny", "s3:*", Resource=["arn:aws:s3:::data-*"])},
    ],
    "roles": [
        {
            "roleName": "writer",
            "roleArn": ROLE,
            "attachedPolicies": ["all"],
            "trustPolicy": policy("Allow", "sts:AssumeRole", Principal={"AWS": "*"}),
        }
    ],
}


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """The URL of a SeaweedFS server of our own, which listens on loopback alone."""
    if not (program := os.environ.get("WEED")):
        pytest.skip("WEED does not name SeaweedFS's server")
    folder = tmp_path_factory.mktemp("s3")
    (folder / "s3.json").write_text(json.dumps(SETTINGS))
    (folder / "roles.json").write_text(json.dumps(ROLES))
    names = [f"{x}.port{y}" for x in ("master", "volume", "filer", "s3") for y in ("", ".grpc")]
    flags = dict(zip(names, free_ports(len(names)), strict=True))
    flags |= dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1")
    flags |= {"dir": ".", "master.telemetry": "false", "master.peers": "none", "s3": "true"}
    flags |= {"s3.config": "s3.json", "s3.iam.config": "roles.json", "s3.port.iceberg": 0}
    flags |= {"volume.max": 500, "master.volumeSizeLimitMB": 8, "volume.minFreeSpace": "10MiB"}
    flags |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
    command = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
    url, log = f"http://127.0.0.1:{flags['s3.port']}", folder / "log"
    with log.open("w") as errors, subprocess.Popen(command, cwd=folder, stderr=errors) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, log.read_text()
                with suppress(OSError), socket.create_connection(("127.0.0.1", flags["s3.port"])):
                    break
                time.sleep(0.2)
            S3FileSystem(**OWNER, endpoint_url=url).mkdir("logs")
            yield url
        finally:
            server.kill()


@pytest.fixture
def place(endpoint, tmp_path, monkeypatch):
    """An empty bucket's URL. The environment names the server, and profiles that can use it."""
    name = f"data-{uuid4().hex}"
    S3FileSystem(**OWNER, endpoint_url=endpoint).mkdir(name)
    sections = [
        f"[profile {profile}]\naws_access_key_id={keys['key']}\n"
        f"aws_secret_access_key={keys['secret']}\n"
        for profile, keys in {"owner": OWNER, "guest": GUEST}.items()
    ]
    sections.append(f"[profile writer]\nrole_arn={ROLE}\nsource_profile=guest\n")
    (tmp_path / "config").write_text("".join(sections))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for variable in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS"):
        monkeypatch.setenv(variable, endpoint)
    S3FileSystem.clear_instance_cache()  # An old one would remember another environment.
    yield f"s3://{name}"
    S3FileSystem.clear_instance_cache()


def spelt_for_aws(keys):
    return {"AWS_ACCESS_KEY_ID": keys["key"], "AWS_SECRET_ACCESS_KEY": keys["secret"]}


def assert_serves_all(place, lake, options):
    """Write, update and read a plain lake and a Delta table, and keep a scaler beside them."""
    given = {"storage_options": options}
    for dest in (f"{place}/plain", ss.delta(f"{place}/delta")):
        add_day(lake, 1)
        add_day(lake, 2)
        SCALER.write(rows(0), dest, **given)
        SCALER.write(lake, dest, mode="overwrite", **given)
        add_day(lake, 2, start=70)
        assert SCALER.write(lake, dest, mode="resume", **given).files == 1
        assert read(dest, **given).sort("id").equals(SCALER.transform(lake).collect())
    SCALER.save(f"{place}/a.scaler", **given)
    assert ss.load(f"{place}/a.scaler", **given).params.equals(SCALER.params)


OPTIONS = {
    "s3fs": OWNER,
    "client": {"client_kwargs": {x.lower(): value for x, value in spelt_for_aws(OWNER).items()}},
    "deltalake": spelt_for_aws(OWNER) | {"AWS_REGION": "eu-west-1", "AWS_ALLOW_HTTP": "true"},
    "profile": {"profile": "owner"},
    "profile with a role": {"profile": "writer"},
    "role": spelt_for_aws(GUEST) | {"AWS_ROLE_ARN": ROLE},
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_options_serve_all_whatever_the_environment_holds(place, tmp_path, monkeypatch, kind):
    for name, value in (spelt_for_aws(GUEST) | {"AWS_SESSION_TOKEN": "stale"}).items():
        monkeypatch.setenv(name, value)
    assert_serves_all(place, tmp_path / "lake", OPTIONS[kind])


@pytest.mark.parametrize("variables", [spelt_for_aws(OWNER), {"AWS_PROFILE": "writer"}])
def test_the_environment_serves_all(place, tmp_path, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_serves_all(place, tmp_path / "lake", None)


@pytest.mark.parametrize("keys", [GUEST, OWNER | {"secret": "mistyped"}])
def test_the_server_refuses_other_credentials(place, keys):
    SCALER.write(rows(0), table := ss.delta(f"{place}/t"), storage_options=OWNER)
    with pytest.raises(ss.SourceError) as caught:
        read(table, storage_options=keys)
    assert keys["secret"] not in str(caught.value)
    with pytest.raises(ss.SourceError, match="403 Forbidden"):  # This is deltalake's own request.
        table.load(keys)
    with pytest.raises(ss.WriteError):
        SCALER.write(rows(0), f"{place}/plain", storage_options=keys)


def test_a_worker_assumes_the_role_itself(place):
    sent = pickle.dumps(Location.of(f"{place}/a", OPTIONS["role"]))
    type((first := pickle.loads(sent)).fs).clear_instance_cache()
    received = pickle.loads(sent)
    assert received.fs is not first.fs
    received.fs.pipe(received.path, b"written")
    assert first.head(7) == b"written"


@pytest.mark.parametrize("setting", ["s3.role-arn", "client.role-arn"])
def test_an_iceberg_catalogs_role_reaches_the_data(place, endpoint, tmp_path, setting):
    # With PyArrow's filesystem, PyIceberg would ask Amazon's own server for the role.
    settings = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO", "s3.endpoint": endpoint}
    settings |= {"s3.access-key-id": GUEST["key"], "s3.secret-access-key": GUEST["secret"]}
    settings |= {"warehouse": f"s3://logs/{uuid4().hex}", setting: ROLE}
    table, held = Iceberg(tmp_path / "table", **settings), rows(0)
    with table.catalog as catalog:
        catalog.create_namespace("features")
        properties = {"write.data.path": f"{place}/data"}
        catalog.create_table("features.rows", held.to_arrow().schema, properties=properties)
        SCALER.write(held, table.handle, mode="overwrite")
        assert read(table.handle).equals(SCALER.transform(held))
        with pytest.raises(PermissionError):
            table.arrow()


def test_a_delta_commit_uses_credentials_that_were_renewed_during_the_job(place, monkeypatch):
    given = {"storage_options": {"profile": "guest"}}
    SCALER.write(rows(0), table := ss.delta(f"s3://logs/{uuid4().hex}"), **given)
    seen, commit = [], TableSink._publish

    def renewing(sink, records):
        held = sink.table.root.fs.s3._request_signer._credentials
        held.access_key, held.secret_key = OWNER.values()

    def committing(sink, records):
        seen.append(sink.table._log._storage_options["aws_access_key_id"])
        commit(sink, records)

    monkeypatch.setattr(TableSink, "_sync", renewing)
    monkeypatch.setattr(TableSink, "_publish", committing)
    SCALER.write(rows(5), table, mode="overwrite", **given)
    assert seen == [OWNER["key"]]
