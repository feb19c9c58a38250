"""Makes single requests to etcd's members, over connections that it reuses.

It uses etcd's JSON gateway, since a gRPC channel has threads of its own and does not survive a
fork. It takes no lock, so any thread, forked child or signal handler may call it.
"""

import collections
import contextlib
import os
import time
from typing import Any, NamedTuple

from etcd3gw import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from multiworld._etcd.address import Credentials, Endpoint
from multiworld._etcd.failures import NOT_ETCD, Kind, RequestError, classify

Message = dict[str, Any]

_MAX_IDLE_CONNECTIONS = 4
# A firewall may forget an idle connection, and the next request on it would then time out.
_MAX_IDLE_TIME = 30.0


class _Idle(NamedTuple):
    client: Etcd3Client
    endpoint: Endpoint
    pid: int  # A forked child must not use its parent's connections.
    expiry: float


class Connections:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._idle: collections.deque[_Idle] = collections.deque()

    def post(
        self, endpoint: Endpoint, path: str, request: Message, token: str, timeout: float
    ) -> Message:
        """Raises RequestError, after which etcd may still carry the request out."""
        client = self._take(endpoint)
        client.timeout = timeout
        # With `hasleader`, a member that has no leader fails at once instead of waiting for one.
        headers = {"Grpc-Metadata-hasleader": "true"} | ({"Authorization": token} if token else {})
        failure = RequestError(Kind.UNUSABLE, NOT_ETCD)
        try:
            answer = client.post(client.get_url(path), json=request, headers=headers)
        except (Etcd3Exception, OSError) as error:
            failure = classify(error)  # It is raised later, since `error` holds the credentials.
        else:
            if isinstance(answer, dict) and "header" in answer:
                self._keep(client, endpoint)
                return answer
        client.session.close()
        raise failure

    def _take(self, endpoint: Endpoint) -> Etcd3Client:
        with contextlib.suppress(IndexError):
            while True:
                idle = self._idle.pop()
                is_ours = (idle.endpoint, idle.pid) == (endpoint, os.getpid())
                if is_ours and time.monotonic() < idle.expiry:
                    return idle.client
                idle.client.session.close()
        credentials = self._credentials
        client = Etcd3Client(
            *endpoint,
            protocol="https" if credentials.uses_tls else "http",
            ca_cert=credentials.ca_file or None,
            cert_cert=credentials.certificate_file or None,
            cert_key=credentials.key_file or None,
            api_path="/v3/",
        )
        # Otherwise a proxy variable or a redirect would send the credentials elsewhere, and .netrc
        # or REQUESTS_CA_BUNDLE would replace them.
        client.session.trust_env = False
        client.session.max_redirects = 0
        return client

    def _keep(self, client: Etcd3Client, endpoint: Endpoint) -> None:
        if len(self._idle) < _MAX_IDLE_CONNECTIONS:
            expiry = time.monotonic() + _MAX_IDLE_TIME
            self._idle.append(_Idle(client, endpoint, os.getpid(), expiry))
        else:
            client.session.close()
