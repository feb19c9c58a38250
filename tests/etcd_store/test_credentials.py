"""An etcd that needs TLS, a client certificate and a password."""

import base64
import logging
import os
import shutil
import ssl
import subprocess
import traceback

import pytest
import torch.distributed as dist

import multiworld as mw

from etcd_store.servers import Etcd, address_of
from harness import Flags, free_address

USER, PASSWORD = "trainer-7f3a", "pass:word é 91c4"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a `.crt` and a `.key` for each of the names below."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the path")
    folder = tmp_path_factory.mktemp("tls")

    def issue(name, subject, *options):
        command = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        files = "-keyout", f"{name}.key", "-out", f"{name}.crt"
        arguments = [*command.split(), "-subj", subject, *files, *options]
        subprocess.run(arguments, cwd=folder, check=True, capture_output=True)

    for name in "ca", "other-ca":
        issue(name, f"/CN={name}", "-addext", "keyUsage=keyCertSign")
    signed = "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"
    issue("server", "/O=server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    issue("client", "/O=client", *signed)
    issue("named", "/CN=client", *signed)
    return folder


@pytest.fixture(scope="module")
def guarded(folder):
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    context.load_cert_chain(folder / "client.crt", folder / "client.key")
    flags = (
        *(f"--cert-file={folder}/server.crt", f"--key-file={folder}/server.key"),
        *(f"--trusted-ca-file={folder}/ca.crt", "--client-cert-auth"),
    )
    start, end = (base64.b64encode(key).decode() for key in (b"/job/", b"/job0"))
    permission = {"permType": "READWRITE", "key": start, "range_end": end}
    with Etcd(folder, [free_address()], *flags, context=context) as etcd:
        etcd.ready()
        for name, password in ("root", "root"), (USER, PASSWORD):
            assert etcd.ask("auth/user/add", {"name": name, "password": password})
            assert etcd.ask("auth/role/add", {"name": name})
            assert etcd.ask("auth/user/grant", {"user": name, "role": name})
        assert etcd.ask("auth/role/grant", {"name": USER, "perm": permission})
        assert etcd.ask("auth/enable", {})
        yield etcd


def use_credentials(folder, **changes):
    os.chdir(folder)
    values = {"CACERT": "ca.crt", "CERT": "client.crt", "KEY": "client.key"}
    values |= {"USER": USER, "PASSWORD": PASSWORD} | changes
    os.environ |= {f"ETCDCTL_{name}": value for name, value in values.items()}


def assert_no_credentials_in(text):
    assert USER not in text
    assert "91c4" not in text


def test_a_world_regroups_after_its_token_has_expired(cluster, folder, guarded, caplog):
    address, formed, expired = address_of(guarded.endpoints, "job"), Flags(), Flags()

    def main():
        caplog.set_level(logging.DEBUG)
        use_credentials(folder, USER=f"{USER}:{PASSWORD}", PASSWORD="")
        world = mw.create_world("w", 0, 1, address)
        store = mw.connect_store(address)
        formed.set()
        expired.wait()
        world.abort()
        world.regroup()
        assert (world.epoch, store.list_keys()) == (1, ["multiworld/world/w"])
        assert repr(store) == f"<EtcdStore {address}>"
        return caplog.text

    member = cluster.start(main)
    formed.wait()
    # Setting a password, even to the same one, ends the user's tokens.
    token = guarded.ask("auth/authenticate", {"name": "root", "password": "root"})["token"]
    assert guarded.ask("auth/user/changepw", {"name": USER, "password": PASSWORD}, token=token)
    expired.set()
    log = member.result()
    assert log.count('/v3/auth/authenticate HTTP/1.1" 200') >= 2
    assert_no_credentials_in(log)


@pytest.mark.parametrize(
    ("changes", "prefix", "cause"),
    [
        ({"PASSWORD": PASSWORD + "x"}, "job", "authentication failed.*check ETCDCTL_USER"),
        ({"USER": "", "PASSWORD": ""}, "job", "set ETCDCTL_USER and ETCDCTL_PASSWORD"),
        ({}, "other", "permission denied.*read and write the prefix"),
        ({"CACERT": "other-ca.crt"}, "job", "its certificate is not trusted"),
        ({"CERT": "named.crt", "KEY": "named.key"}, "job", "ETCDCTL_CERT must have no CN"),
    ],
)
def test_a_refusal_ends_the_join_and_names_its_cause(
    cluster, folder, guarded, changes, prefix, cause
):
    def main():
        use_credentials(folder, **changes)
        address = address_of(guarded.endpoints, prefix)
        with pytest.raises(mw.JoinError, match=cause) as joining:
            mw.create_world("w", 0, 1, address)
        with pytest.raises(dist.DistStoreError, match=cause) as connecting:
            mw.connect_store(address)
        return [traceback.format_exception(each.value) for each in (joining, connecting)]

    assert_no_credentials_in(str(cluster.start(main).result()))


@pytest.mark.parametrize(
    ("changes", "kind", "cause"),
    [
        ({"CERT": "", "KEY": ""}, ConnectionError, "ETCDCTL_CERT"),
        ({"CACERT": "", "CERT": "", "KEY": ""}, ConnectionError, "ETCDCTL_CACERT"),
        ({"CACERT": "absent"}, ValueError, "ETCDCTL_CACERT must name a PEM file.*No such file"),
        ({"KEY": "server.key"}, ValueError, "ETCDCTL_CERT and ETCDCTL_KEY must name"),
        ({"KEY": PASSWORD}, ValueError, "ETCDCTL_CERT and ETCDCTL_KEY must name"),
        ({"KEY": ""}, ValueError, "set both ETCDCTL_CERT and ETCDCTL_KEY"),
        ({"USER": ""}, ValueError, "set both ETCDCTL_USER and ETCDCTL_PASSWORD"),
    ],
)
def test_a_bad_setting_is_named(cluster, folder, guarded, changes, kind, cause):
    def main():
        use_credentials(folder, **changes)
        with pytest.raises(kind, match=cause) as caught:
            mw.connect_store(address_of(guarded.endpoints, "job"))
        return traceback.format_exception(caught.value)

    assert_no_credentials_in(str(cluster.start(main).result()))
