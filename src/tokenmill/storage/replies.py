"""The HTTP reply behind a storage client's error. Each client keeps it in another place."""

from collections.abc import Mapping
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    """The names are in lower case."""


def reply_of(error: BaseException | None) -> Reply | None:
    """The reply that led to an error, if one did. Clients wrap one error in another, so this follows the chain."""
    while error is not None:
        if reply := _own_reply(error):
            return reply
        error = error.__cause__ or error.__context__
    return None


def status_of(error: BaseException) -> int | None:
    """The HTTP status that led to an error, if one did."""
    reply = reply_of(error)
    return reply.status if reply else None


def _own_reply(error: BaseException) -> Reply | None:
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore
        details = response.get("ResponseMetadata", {})
        status = details.get("HTTPStatusCode")
        headers = details.get("HTTPHeaders")
    elif hasattr(response, "status_code"):  # requests, httpx and Azure's client
        status = getattr(response, "status_code", None)
        headers = getattr(response, "headers", None)
    elif hasattr(error, "status"):  # aiohttp
        status = error.status
        headers = getattr(error, "headers", None)
    else:  # gcsfs
        status = getattr(error, "code", None)
        headers = None
    if not isinstance(status, int):
        return None
    return Reply(status, {name.lower(): value for name, value in (headers or {}).items()})
