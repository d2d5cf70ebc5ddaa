"""A node's own keys and certificate, the keys of its services, and what their dates say about the clock."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509

from partseal.adapters.doctor.findings import Finding, fault, ok, warning
from partseal.crypto import certificates
from partseal.crypto.roster import Roster
from partseal.identity import tls
from partseal.keys.client import followed_address
from partseal.keys.home import Folder
from partseal.keys.keyfiles import read_file
from partseal.model.errors import InputError, PartsealError
from partseal.node.services import keys_of
from partseal.node.upstream_key import UpstreamKey
from partseal.settings.config import Config

SET_THE_CLOCK = "compare the clocks with a good one, and run NTP on each machine"

_SYNC = "run `partseal authority sync` where the authority's home is"
_RESTORE = "put the file back from a backup, or get new keys with `partseal authority add NAME --replace`"


def own_keys(config: Config, folder: Folder, roster: Roster) -> Iterator[Finding]:
    try:
        folder.keyring_under(roster)
        if roster.is_revoked(folder.name):
            yield fault("keys", f"{folder.name} is revoked", "enrol it anew: `partseal authority add NAME --replace`")
        elif not folder.holds_current_key(roster):
            yield fault("keys", f"{folder.path} lacks the newest signing key of {folder.name}", _RESTORE)
        elif not folder.has_current_grant(roster):
            yield fault("keys", "its attribute keys are missing or old, so it cannot open what is sealed now", _SYNC)
        else:
            yield ok("keys", f"the keys of {folder.name} are current")
    except PartsealError as error:
        yield fault("keys", error, _RESTORE)
    if followed_address(folder, config.authority) and time.time() > (roster.fresh_until or time.time() + 1):
        yield fault("keys", "the roster is stale, so nothing is sealed", "let the running node reach its authority")


def certificate(config: Config, folder: Folder, roster: Roster) -> Iterator[Finding]:
    files, now = tls.files_of(config, folder), time.time()
    renew = "get a new one from its issuer" if config.identity.cert else _SYNC
    try:
        tls.server_context(config, folder)
        own, *_ = chain = read_file(files.cert, x509.load_pem_x509_certificates)
        trusted = read_file(files.ca, x509.load_pem_x509_certificates)
    except InputError as error:
        yield fault("certificate", error, f"put the certificate, its key and the CA file back; or {renew}")
        return
    issuers = [each for each in trusted if certificates.issued_by(chain[-1], each)]
    ends = f"{own.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
    if roster.is_revoked_certificate(own.serial_number):
        yield fault("certificate", f"{files.cert} is revoked", renew)
    elif now < own.not_valid_before_utc.timestamp():
        yield fault("certificate", f"{files.cert} is not valid yet, so a clock is wrong", SET_THE_CLOCK)
    elif now > own.not_valid_after_utc.timestamp():
        yield fault("certificate", f"{files.cert} expired on {ends}", f"if this machine's clock is right, {renew}")
    elif not issuers:
        # A node may trust only its callers' CA, and have its own certificate from another.
        found = warning if config.identity.cert else fault
        yield found("certificate", f"no CA in {files.ca} issued {files.cert}", f"add that CA to the file, or {renew}")
    elif not any(certificates.in_date(each, now) for each in issuers):
        yield fault("certificate", f"the CA's certificate in {files.ca} is out of date", renew)
    elif now >= certificates.renewal_time(own):
        yield warning("certificate", f"{files.cert} ends on {ends}", f"a running node may renew it; or {renew}")
    else:
        yield ok("certificate", f"valid until {ends}")


def clock(config: Config, roster: Roster) -> Iterator[Finding]:
    if (ahead := roster.issued - time.time()) > config.limits.clock_skew:
        yield fault("clock", f"the roster was signed {ahead:,.0f} seconds from now, so a clock is wrong", SET_THE_CLOCK)
    else:
        yield ok("clock", "it is not behind the authority's last signature")


def service_keys(config: Config) -> Iterator[Finding]:
    for name, service in config.services.items():
        if service.key_env and not os.environ.get(service.key_env, "").strip():
            advice = "export it where the node starts"
            yield warning("keys", f"{service.key_env}, the key of {name}, is not set in this shell", advice)
            continue
        try:
            keys_of(config.model_copy(update={"services": {name: service}}))
        except InputError as error:
            yield fault("keys", error, f"put the key of {name} there, alone on one line")
    try:
        UpstreamKey(config)
    except InputError as error:
        yield fault("keys", error, "put the agent's key there, alone on one line")


def secrecy(config: Config, folder: Folder) -> Iterator[Finding]:
    own = (folder.secrets_file, tls.files_of(config, folder).key, folder.path / "agent.token")
    others = (config.upstream_key_file, *(each.key_file for each in config.services.values()))
    for path in dict.fromkeys(each for each in (*own, *others) if each and os.path.isfile(each)):
        if path.stat().st_mode & 0o006:
            # Container platforms mount secrets for all to read, so only partseal's own files are known to be wrong.
            found = fault if path.parent == folder.path else warning
            yield found("secrets", f"{path} is open to every user", f"run `chmod 600 {path}`")
        if _git_would_commit(path):
            yield fault("secrets", f"git would commit {path}", "add it to .gitignore; if it was committed, replace it")


def _git_would_commit(path: Path) -> bool:
    if (git := shutil.which("git")) is None:
        return False
    command = [git, "-c", "core.fsmonitor=false", "check-ignore", "-q", "--", f"./{path.name}"]
    return subprocess.run(command, cwd=path.parent, capture_output=True, check=False).returncode == 1
