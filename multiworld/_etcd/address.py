"""Where an etcd cluster is, and how this process identifies itself there."""

import dataclasses
import os
import re
import ssl

from multiworld._core.store import join_address, parse_address

Endpoint = tuple[str, int]

_FORM = 'an etcd address must be "etcd://host:port[,host:port]/prefix"'


@dataclasses.dataclass(frozen=True)
class Address:
    endpoints: tuple[Endpoint, ...]
    prefix: str

    @classmethod
    def parse(cls, location: str) -> "Address":
        """Parses what follows "etcd://"."""
        if set(location) & set("@?"):  # The text may hold a password, so the error omits it.
            raise ValueError(
                f"{_FORM}, with no user and no query. Credentials come from ETCDCTL_USER,"
                " ETCDCTL_PASSWORD, ETCDCTL_CACERT, ETCDCTL_CERT and ETCDCTL_KEY"
            )
        members, _, prefix = location.partition("/")
        endpoints = [parse_address(each, f"{_FORM}, with host:port") for each in members.split(",")]
        for host, _ in endpoints:
            if not re.fullmatch(r"[\w.:%-]+", host):  # A "#" would change the meaning of a URL.
                raise ValueError(f"{_FORM}, with a host's name or IP address, not {host!r}")
        prefix = prefix.strip("/")
        if not prefix or not prefix.isprintable():
            raise ValueError(f"{_FORM}, with a prefix that sets its keys apart, not {prefix!r}")
        return cls(tuple(dict.fromkeys(endpoints)), prefix)

    def __str__(self) -> str:
        return f"etcd://{','.join(join_address(*each) for each in self.endpoints)}/{self.prefix}"


@dataclasses.dataclass(frozen=True, repr=False)
class Credentials:
    """The values of etcdctl's variables. Those that are not set are empty."""

    ca_file: str
    certificate_file: str
    key_file: str
    user: str
    password: str

    @classmethod
    def from_environment(cls) -> "Credentials":
        ca_file, certificate_file, key_file = map(
            _path_in, ("ETCDCTL_CACERT", "ETCDCTL_CERT", "ETCDCTL_KEY")
        )
        user = os.environ.get("ETCDCTL_USER", "")
        password = os.environ.get("ETCDCTL_PASSWORD", "")
        if not password:
            user, _, password = user.partition(":")
        if bool(user) != bool(password):
            raise ValueError(
                "set both ETCDCTL_USER and ETCDCTL_PASSWORD, or ETCDCTL_USER=name:password"
            )
        if bool(certificate_file) != bool(key_file):
            raise ValueError("set both ETCDCTL_CERT and ETCDCTL_KEY, or neither")
        return cls(ca_file, certificate_file, key_file, user, password)

    @property
    def uses_tls(self) -> bool:
        return bool(self.ca_file or self.certificate_file)

    def check_files(self) -> None:
        """The errors omit the variables' values, since one may hold a key instead of its path."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            requirement = "ETCDCTL_CACERT must name a PEM file of certificates"
            if self.ca_file:
                context.load_verify_locations(self.ca_file)
            requirement = (
                "ETCDCTL_CERT and ETCDCTL_KEY must name the PEM files of a certificate and of its"
                " unencrypted key"
            )
            if self.certificate_file:  # Without a password, OpenSSL would prompt for one.
                context.load_cert_chain(self.certificate_file, self.key_file, password="")
        except OSError as error:
            raise ValueError(f"{requirement}: {error.strerror}") from None


def _path_in(variable: str) -> str:
    """Each new connection reads the file, and the program may have changed its folder by then."""
    path = os.environ.get(variable, "").strip()
    return path and os.path.abspath(path)
