"""The endpoint and credentials for S3: from the AWS_* variables, and then from boto3's profiles."""

import json
import os
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from tensorkeep.errors import UnavailableError

if TYPE_CHECKING:
    from obstore.store import S3Config, S3CredentialProvider

_REGION = ("AWS_REGION", "AWS_DEFAULT_REGION")
_ENDPOINT = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT")
_ROLE = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_METADATA_ENDPOINT",
)
# boto3 hands out credentials with as little as ten minutes left, and obstore asks again five
# minutes before this time is over.
_CREDENTIALS_LAST = timedelta(minutes=9)


class Account(NamedTuple):
    """What obstore needs besides the variables. Without `credentials`, it finds them itself."""

    config: "S3Config"
    credentials: "S3CredentialProvider | None" = None


def find_account(url: str) -> Account:
    """The account for a store. Each setting comes from the environment, else from the profile."""
    named = _is_set("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    signed_in = unsigned or _is_set("AWS_ACCESS_KEY_ID") or (_is_set(*_ROLE) and not named)
    if signed_in and not named and _is_set(*_REGION, *_ENDPOINT):
        # A default profile may be for another service, whose endpoint must not get these keys.
        return Account({})
    try:
        return _from_profile(credentials=not signed_in)
    except Exception as error:  # A profile can run a program or call a service; any may fail.
        if signed_in:
            return Account({})
        raise UnavailableError(f"Cannot sign in to {url}: {_cause(error)}") from None


def _from_profile(*, credentials: bool) -> Account:
    import boto3  # type: ignore[import-untyped]
    import botocore.session  # type: ignore[import-untyped]
    from botocore.configprovider import ConfiguredEndpointProvider  # type: ignore[import-untyped]
    from botocore.exceptions import NoCredentialsError  # type: ignore[import-untyped]
    from obstore.auth.boto3 import Boto3CredentialProvider

    core = botocore.session.Session()
    # boto3 does not read $AWS_REGION, and needs the region to assume a role.
    session = boto3.Session(botocore_session=core, region_name=os.environ.get("AWS_REGION") or None)
    config: S3Config = {"region": session.region_name} if session.region_name else {}
    if not _is_set(*_ENDPOINT) and not core.get_config_variable("ignore_configured_endpoint_urls"):
        endpoints = ConfiguredEndpointProvider(core.full_config, core.get_scoped_config(), "s3")
        if endpoint := endpoints.provide():
            config["endpoint"] = endpoint
    if not credentials:
        return Account(config)
    if session.get_credentials() is None:
        raise NoCredentialsError
    provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_LAST)
    provider()  # Roles and single sign-on fail only when they are first used.
    return Account(config, provider)


def without_program_output(text: str) -> str:
    """Hide what a profile's credential program has printed, since it may hold a secret."""
    return "the profile's credential_process failed" if "custom-process" in text else text


def _cause(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "profiles need boto3. Install tensorkeep with its `s3` extra."
    text = without_program_output(str(error))
    if isinstance(error, json.JSONDecodeError):
        text = "the profile's credential_process, or its cached sign-in, gave no valid JSON"
    return (
        f"{text.strip().rstrip('.')}. Set $AWS_PROFILE to a profile of ~/.aws that works, or set "
        "$AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY."
    )


def _is_set(*names: str) -> bool:
    return any(os.environ.get(name) for name in names)
