"""A new host's side of an invitation: it makes its keys, sends the public halves, and stores the answer.

Its keys are stored before they are sent, and the folder counts as joined only once it is whole. So after a crash at
any point, the same command finishes the job.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from cryptography import x509

from partseal.crypto import certificates
from partseal.crypto.enrolment import key_request
from partseal.crypto.invitation import Invitation, digest_of
from partseal.crypto.records import pack, typed, unpacked
from partseal.crypto.roster import Roster
from partseal.keys.authority.change import make_keys
from partseal.keys.client import JOINED, AuthorityClient, InvitedClient
from partseal.keys.home import POLICY, ROSTER, Folder, is_home
from partseal.keys.keyfiles import locked, read_file, update_file, write_file
from partseal.model.errors import InputError

_JOINING = "invitation.pending"


def is_enrolled(path: Path) -> bool:
    """Say whether a node can start from this folder with no invitation."""
    unfinished = (path / _JOINING).exists() and not (path / JOINED).exists()
    return not unfinished and Folder(path, "").secrets_file.exists() and (path / ROSTER).exists()


def join(path: Path, invitation: Invitation, signing_key: str | None = None) -> bool:
    """Enrol the folder at `path`, and return False if this invitation has already done so."""
    folder, mark = Folder(path, invitation.name), f"{digest_of(invitation.secret).hex()}\n".encode()
    if _holds(path / JOINED, mark):
        return False
    _check_place(folder)
    client = InvitedClient(invitation)
    if (path / ROSTER).exists():
        trusted = read_file(folder.ca, x509.load_pem_x509_certificates)
        if client.ca.subject not in [each.subject for each in trusted]:
            raise InputError(f"{path}: this folder belongs to another authority; name a new or empty folder")
    path.mkdir(0o700, parents=True, exist_ok=True)
    with locked(folder.renewal_lock):
        if _holds(path / JOINED, mark):
            return False
        with suppress(PermissionError):  # a mounted folder may belong to another account
            path.chmod(0o700)
        folder.finish_renewal()
        if _holds(path / _JOINING, mark):
            request = key_request(folder.secrets(), now=time.time(), tls=folder.new_tls_key())
        else:
            request = make_keys(folder, signing_key)
            write_file(path / _JOINING, mark)
        answer = client.join(pack("join request", {"secret": invitation.secret, "request": request}))
        with unpacked("welcome", answer) as welcome, unpacked("renewal", welcome["renewal"]) as fields:
            roster, policy = Roster(typed(fields["roster"], bytes)), typed(welcome["policy"], dict)
            grant, chain = typed(fields["grant"], bytes), typed(fields["certificate"], bytes)
        _store_policy(path, policy)
        if not folder.ca.exists():
            write_file(folder.ca, certificates.certificate_pem(client.ca))
        write_file(folder.grant_file, grant, private=True)
        write_file(folder.cert, chain)
        write_file(folder.authority_file, f"{invitation.url}\n".encode())
        write_file(path / ROSTER, roster.to_bytes())
        folder.keyring()  # it opens the grant, moves the new TLS key into place, and trusts the roster's CAs
        write_file(path / JOINED, mark)
        (path / _JOINING).unlink()
    return True


def fetch_policy(folder: Folder, client: AuthorityClient) -> bool:
    """Copy the authority's policy into a folder, and say whether it differed. A weaker one still waits there."""
    with unpacked("policy", client.policy()) as fields:
        files = typed(fields["files"], dict)
    return _store_policy(folder.path, files)


def _store_policy(path: Path, files: Mapping[str, bytes]) -> bool:
    for name, data in files.items():
        inside = type(name) is str and not name.startswith("/") and ".." not in PurePosixPath(name).parts
        if not (inside and type(data) is bytes and (name == POLICY or name.endswith(".rego"))):
            raise InputError("the authority's policy names a file that does not belong in a principal's folder")
    changed = [name for name, data in files.items() if not _holds(path / name, data)]
    for name in sorted(changed, key=lambda each: each == POLICY):  # the policy goes after the files that it names
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        update_file(path / name, files[name])
    return bool(changed)


def _check_place(folder: Folder) -> None:
    path = folder.path
    # The folder is listed first, since the same command may be making its keys there at this moment.
    others = path.exists() and any(each.name[0] != "." and each.name != "lost+found" for each in path.iterdir())
    if folder.secrets_file.exists():
        Folder.find(path, folder.name)
    elif others:
        cause = "this is an authority's home" if is_home(path) else "it holds other files, and nothing is overwritten"
        raise InputError(f"{path}: {cause}; name a new or empty folder")


def _holds(path: Path, data: bytes) -> bool:
    return path.exists() and path.read_bytes() == data
