"""An S3 filesystem that assumes a role. Importing this module needs the extra `s3`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from aiobotocore.credentials import (
    AioAssumeRoleCredentialFetcher,
    AioDeferredRefreshableCredentials,
)
from aiobotocore.session import AioSession
from s3fs import S3FileSystem

_KEYS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
}


def with_role(remote: S3FileSystem, role_arn: str, role_session_name: str | None = None) -> Any:
    """Return a like filesystem, which uses this one's credentials only to assume the role."""
    return RoleFileSystem(role_arn, role_session_name or "streamscale", remote.storage_options)


class RoleFileSystem(S3FileSystem):  # type: ignore[misc]
    """It is pickled as its arguments, so each worker assumes the role, and renews it, itself."""

    def __init__(self, role: str, name: str, options: Mapping[str, Any]) -> None:
        own, client = dict(options), dict(options.get("client_kwargs") or {})
        keys = [(own.pop(ours, None), client.pop(theirs, None)) for ours, theirs in _KEYS.items()]
        profile = own.pop("profile", None)
        source = AioSession(profile=profile)
        if any(keys[0]):
            source.set_credentials(*(one or other for one, other in keys))
        session = _RoleSession(source, client.get("region_name"), role, name, profile)
        super().__init__(**own | {"client_kwargs": client, "session": session})


class _RoleSession(AioSession):  # type: ignore[misc]
    def __init__(
        self, source: AioSession, region: str | None, role: str, name: str, profile: str | None
    ) -> None:
        super().__init__(profile=profile)
        self._source, self._role, self._name = source, role, name
        self._sts = partial(source.create_client, region_name=region)
        self._assumed: Any = None

    async def get_credentials(self) -> Any:
        if self._assumed is None:
            if (own := await self._source.get_credentials()) is None:
                raise PermissionError(f"there are no credentials with which to assume {self._role}")
            fetcher = AioAssumeRoleCredentialFetcher(
                self._sts, own, self._role, {"RoleSessionName": self._name}
            )
            self._assumed = AioDeferredRefreshableCredentials(
                fetcher.fetch_credentials, "assume-role"
            )
        return self._assumed
