"""Options for S3, which may have the names of s3fs or those of deltalake and Polars."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from streamscale.errors import UsageError, suggest

SCHEMES = ("s3://", "s3a://")
# Where s3fs takes each option. Its name may be in either case, and may start with `aws_`.
_PLACES = {
    "access_key_id": "key",
    "secret_access_key": "secret",
    **dict.fromkeys(("session_token", "token"), "token"),
    **dict.fromkeys(("endpoint_url", "endpoint", "endpoint_url_s3"), "endpoint_url"),
    **dict.fromkeys(("region", "default_region", "region_name"), "client_kwargs.region_name"),
    "profile": "profile",
    "skip_signature": "anon",
    "request_payer": "requester_pays",
    "virtual_hosted_style_request": "config_kwargs.s3.addressing_style",
    "server_side_encryption": "s3_additional_kwargs.ServerSideEncryption",
    "sse_kms_key_id": "s3_additional_kwargs.SSEKMSKeyId",
    **dict.fromkeys(("role_arn", "iam_role_arn"), "role_arn"),
    **dict.fromkeys(("role_session_name", "iam_role_session_name"), "role_session_name"),
}
_SWITCHES = {
    "skip_signature": (False, True),
    "request_payer": (False, True),
    "virtual_hosted_style_request": ("path", "virtual"),
}
_ONLY_FOR_DELTALAKE = {
    "allow_http",
    "conditional_put",
    "s3_allow_unsafe_rename",
    "timeout",
    "connect_timeout",
}


def for_s3fs(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under the names of s3fs, and those of a role under `with_role`'s."""
    named = {name: value for name, value in options.items() if _short(name) not in _PLACES}
    for name, value in options.items():
        if (short := _short(name)) in _SWITCHES:
            value = _SWITCHES[short][str(value).lower() in ("true", "1", "yes", "on", "y")]  # noqa: PLW2901
        if short in _PLACES:
            named = _with(named, _PLACES[short].split("."), value)
        elif short in _ONLY_FOR_DELTALAKE:
            del named[name]
        elif short != name:
            known = [f"AWS_{each.upper()}" for each in (*_PLACES, *_ONLY_FOR_DELTALAKE)]
            raise UsageError(
                f"The storage option {name!r} is not known. {suggest(name.upper(), known)}"
            )
    return named


def for_deltalake(remote: Any, options: Mapping[str, Any]) -> dict[str, str]:
    """Return what lets deltalake reach S3 just as this s3fs filesystem does, for now.

    deltalake would search for credentials in its own way, and might find other ones or none.
    """
    client, extras = remote.s3.meta, remote.s3_additional_kwargs
    named = {_short(x): value for x, value in options.items() if _short(x) in _ONLY_FOR_DELTALAKE}
    named |= {"skip_signature": True} if remote.anon else _credentials(remote)
    if not (urlsplit(client.endpoint_url).hostname or "").endswith(
        (".amazonaws.com", ".amazonaws.com.cn")
    ):
        named["endpoint_url"] = client.endpoint_url
        named["allow_http"] = client.endpoint_url.startswith("http://")
    elif (client.config.s3 or {}).get("addressing_style") == "virtual":
        named["virtual_hosted_style_request"] = True
    named |= {
        "region": None if client.region_name == "aws-global" else client.region_name,
        "request_payer": bool(remote.req_kw) or None,
        "server_side_encryption": extras.get("ServerSideEncryption"),
        "sse_kms_key_id": extras.get("SSEKMSKeyId"),
    }
    return {
        name if name.endswith("timeout") else f"aws_{name}": str(value).lower()
        if isinstance(value, bool)
        else str(value)
        for name, value in named.items()
        if value is not None
    }


def _credentials(remote: Any) -> dict[str, str | None]:
    from fsspec.asyn import sync

    if (found := remote.s3._request_signer._credentials) is None:
        raise PermissionError("Unable to locate credentials")
    now = sync(remote.loop, found.get_frozen_credentials)  # This renews those that expire soon.
    # Given no token, deltalake would add the environment's, which belongs to other keys.
    no_token = "" if os.environ.get("AWS_SESSION_TOKEN") else None
    return {
        "access_key_id": now.access_key,
        "secret_access_key": now.secret_key,
        "session_token": now.token or no_token,
    }


def _short(name: str) -> str:
    return name.lower().removeprefix("aws_")


def _with(options: Mapping[str, Any], path: list[str], value: Any) -> dict[str, Any]:
    first, *rest = path
    return {**options, first: _with(options.get(first) or {}, rest, value) if rest else value}
