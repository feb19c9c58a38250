"""Sends a request to etcd's members in turn, until one answers it."""

import logging
import math
import time

import torch.distributed as dist

from multiworld._core.store import join_address
from multiworld._etcd.address import Address, Credentials, Endpoint
from multiworld._etcd.connections import Connections, Message
from multiworld._etcd.failures import Kind, RequestError

# How long a request is repeated. An election takes one or two seconds with etcd's defaults.
RETRY_TIMEOUT = 30.0
# A request that went to a leader which then died gets no answer, so the first timeout is short. It
# doubles with each round of the members, up to just over etcd's own 7 s.
_FIRST_TIMEOUT, _LONGEST_TIMEOUT = 2.0, 8.0
# A healthy member needs time to answer even if the deadline is near.
_SHORTEST_TIMEOUT = 1.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 0.5
# An outage that lasts this long is more than an election.
WARNING_DELAY = 5.0

_log = logging.getLogger("multiworld")


class UnavailableError(ConnectionError, dist.DistNetworkError):
    """Etcd did not answer. A write may have been applied, or may yet be."""


class RefusedError(dist.DistStoreError):
    """Repeating the request would not help."""


class Cluster:
    """Threads share its attributes without a lock. A stale value only costs another request."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self._address = address
        self._credentials = credentials
        self._connections = Connections(credentials)
        self._first = 0  # The index of the member that the next round starts with.
        self._has_answered = False
        self._token: str | None = None  # Empty if etcd needs none.
        self._has_warned = False

    def call(self, path: str, request: Message, deadline: float = math.inf) -> Message:
        """Etcd may carry `request` out more than once, so that must be harmless."""
        start = time.monotonic()
        deadline = min(deadline, start + RETRY_TIMEOUT)
        timeout, backoff = _FIRST_TIMEOUT, _FIRST_BACKOFF
        while True:
            failures: dict[Endpoint, RequestError] = {}
            for endpoint in self._in_order():
                time_left = max(deadline - time.monotonic(), _SHORTEST_TIMEOUT)
                try:
                    answer = self._call_member(endpoint, path, request, min(timeout, time_left))
                except RequestError as failure:
                    failures[endpoint] = failure
                    if failure.kind is Kind.REFUSED:
                        raise RefusedError(f"{self._address} refused: {failure.reason}") from None
                else:
                    self._first = self._address.endpoints.index(endpoint)
                    self._has_answered, self._has_warned = True, False
                    return answer
                # Otherwise calls that have time for one member would all try the same one.
                self._first = self._address.endpoints.index(endpoint) + 1
                self._raise_or_warn(failures, start, deadline)
            time.sleep(backoff)
            timeout = min(2 * timeout, _LONGEST_TIMEOUT)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    def _in_order(self) -> tuple[Endpoint, ...]:
        endpoints, first = self._address.endpoints, self._first
        return endpoints[first:] + endpoints[:first]

    def _raise_or_warn(
        self, failures: dict[Endpoint, RequestError], start: float, deadline: float
    ) -> None:
        kinds = {failure.kind for failure in failures.values()}
        reasons = "; ".join(f"{join_address(*at)}: {why.reason}" for at, why in failures.items())
        all_failed = len(failures) == len(self._address.endpoints)
        if all_failed and kinds == {Kind.UNUSABLE}:
            raise RefusedError(f"cannot use {self._address}: {reasons}")
        problem = f"no store answers at {self._address}: {reasons}"
        # With no sign of a cluster there, the caller decides whether to wait for one to start.
        is_absent = all_failed and not self._has_answered and kinds <= {Kind.DOWN, Kind.UNUSABLE}
        if is_absent or time.monotonic() >= deadline:
            raise UnavailableError(problem)
        if time.monotonic() >= start + WARNING_DELAY and not self._has_warned:
            self._has_warned = True
            _log.warning("%s. Until it does, joins and regroups that need it wait", problem)

    def _call_member(
        self, endpoint: Endpoint, path: str, request: Message, timeout: float
    ) -> Message:
        if (token := self._token) is not None:
            try:
                return self._connections.post(endpoint, path, request, token, timeout)
            except RequestError as failure:
                if failure.kind is not Kind.UNAUTHENTICATED:
                    raise
        # A token expires when it is idle, and may when etcd restarts or its users change.
        self._token = token = self._authenticate(endpoint, timeout)
        try:
            return self._connections.post(endpoint, path, request, token, timeout)
        except RequestError as failure:
            if failure.kind is Kind.UNAUTHENTICATED and not self._credentials.user:
                failure.kind = Kind.REFUSED
            raise

    def _authenticate(self, endpoint: Endpoint, timeout: float) -> str:
        if not self._credentials.user:
            return ""
        try:
            answer = self._connections.post(
                endpoint,
                "auth/authenticate",
                {"name": self._credentials.user, "password": self._credentials.password},
                "",
                timeout,
            )
        except RequestError as failure:
            if "authentication is not enabled" in failure.reason:
                return ""
            raise
        return str(answer.get("token", ""))
