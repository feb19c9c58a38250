"""Says what a failed request to one etcd member means, in words that hold no credentials."""

import dataclasses
import enum
import json
import ssl

import requests
from etcd3gw.exceptions import ConnectionTimeoutError, Etcd3Exception


class Kind(enum.Enum):
    BUSY = enum.auto()  # The member is slow or has no leader.
    DOWN = enum.auto()  # The connection failed.
    UNUSABLE = enum.auto()  # This member will never serve this process, but another may.
    UNAUTHENTICATED = enum.auto()  # The request needs a new token.
    REFUSED = enum.auto()  # Every member would refuse the request.


@dataclasses.dataclass(eq=False)
class RequestError(Exception):
    kind: Kind
    reason: str


NOT_ETCD = "it is not the JSON gateway of etcd 3.4 or later"

# gRPC's CANCELLED, UNKNOWN, DEADLINE_EXCEEDED, INTERNAL and UNAVAILABLE.
_TRANSIENT_CODES = {1, 2, 4, 13, 14}

# Etcd gives one code to errors of several kinds, so its own client compares the messages too.
_TOKEN_MESSAGES = ("invalid auth token", "revision of auth store is old", "user name is empty")
_REMEDIES = {
    "user name is empty": "set ETCDCTL_USER and ETCDCTL_PASSWORD",
    "authentication failed": "check ETCDCTL_USER and ETCDCTL_PASSWORD",
    "permission denied": "the user must be allowed to read and write the prefix",
    "request is too large": "the limit is etcd's --max-request-bytes",
    "larger than max": "the limit is etcd's --max-request-bytes",
    "database space exceeded": "compact and defragment etcd, and disarm its alarm",
}


def classify(error: Exception) -> RequestError:
    """Takes an exception of etcd3gw or requests."""
    if isinstance(error, Etcd3Exception) and error.args:  # It has an HTTP status.
        return _of_response(str(error.args[0]), error.detail_text or "")
    if isinstance(error, ConnectionTimeoutError):
        return RequestError(Kind.BUSY, "it does not answer")
    if isinstance(error, requests.JSONDecodeError | requests.TooManyRedirects):
        return RequestError(Kind.UNUSABLE, NOT_ETCD)
    return _of_connection(_socket_error_in(error))


def _of_response(status: str, body: str) -> RequestError:
    try:
        answer = json.loads(body)
        code, message = int(answer["code"]), str(answer["message"])
    except (ValueError, KeyError, TypeError):
        return _of_plain_response(status, body)
    reason = message.removeprefix("etcdserver: ")
    reason += "".join(f" ({remedy})" for text, remedy in _REMEDIES.items() if text in message)
    if any(text in message for text in _TOKEN_MESSAGES):
        return RequestError(Kind.UNAUTHENTICATED, reason)
    is_transient = code in _TRANSIENT_CODES or "too many requests" in message
    return RequestError(Kind.BUSY if is_transient else Kind.REFUSED, reason)


def _of_plain_response(status: str, body: str) -> RequestError:
    """The body is never quoted, because a server that is not etcd may echo the request in it."""
    if "CommonName" in body:
        reason = "with authentication enabled, the certificate in ETCDCTL_CERT must have no CN"
        return RequestError(Kind.UNUSABLE, reason)
    if "HTTPS" in body:
        return RequestError(Kind.UNUSABLE, "it expects TLS (set ETCDCTL_CACERT)")
    if status in ("Bad Gateway", "Service Unavailable", "Gateway Timeout"):  # From a proxy.
        return RequestError(Kind.BUSY, status)
    return RequestError(Kind.UNUSABLE, NOT_ETCD)


def _socket_error_in(error: BaseException | None) -> OSError | None:
    """Looks under the exceptions that etcd3gw, requests and urllib3 wrap it in."""
    while error is not None:
        if isinstance(error, OSError) and not isinstance(error, requests.RequestException):
            return error
        error = error.__context__
    return None


def _of_connection(cause: OSError | None) -> RequestError:
    hint = "check ETCDCTL_CACERT and ETCDCTL_CERT"
    if isinstance(cause, ssl.SSLCertVerificationError):
        reason = f"its certificate is not trusted: {cause.verify_message} (check ETCDCTL_CACERT)"
        return RequestError(Kind.UNUSABLE, reason)
    if isinstance(cause, ssl.SSLError):
        return RequestError(Kind.DOWN, f"TLS failed: {cause.strerror} ({hint})")
    if cause is None or isinstance(cause, ConnectionResetError | BrokenPipeError):
        return RequestError(Kind.DOWN, f"it closed the connection (if it expects TLS, {hint})")
    if isinstance(cause, TimeoutError):
        return RequestError(Kind.BUSY, "it does not answer")
    return RequestError(Kind.DOWN, cause.strerror or str(cause))
