"""`partseal init`: a new authority, and a folder for each principal in a policy."""

import time
from collections.abc import Mapping
from pathlib import Path

import partseal.policy
from partseal.crypto.authority import Authority
from partseal.crypto.certificates import TRUST_DOMAIN, check_trust_domain
from partseal.crypto.enrolment import KeyRequest
from partseal.crypto.roster import AUTHORITY
from partseal.custody.urls import next_place
from partseal.keys.authority import vault
from partseal.keys.authority.change import copy_policy, make_keys
from partseal.keys.authority.operations import AuthorityAdmin, new_home
from partseal.keys.authority.publishing import each_folder
from partseal.keys.authority.settings import SETTINGS, TEMPLATE
from partseal.keys.authority.wrapping import WrappingKey
from partseal.keys.home import Folder
from partseal.keys.keyfiles import write_file
from partseal.model.errors import InputError
from partseal.policy.in_force import PolicyFiles

DEFAULT_POLICY = Path(partseal.policy.__file__).with_name("starters") / "health-care.yaml"


def create_home(
    home: Path,
    policy: Path | None = None,
    trust_domain: str = TRUST_DOMAIN,
    *,
    wrapping_key: str | None = None,
    ca_key: str | None = None,
    signing_keys: Mapping[str, str] | None = None,
    authority_only: bool = False,
) -> None:
    """Make a working set-up for a policy's principals. It overwrites nothing, and on failure leaves nothing.

    The keys are given as URLs in custody. A key that was made there stays, and the next attempt uses it.
    """
    files = PolicyFiles.read(Path(policy or DEFAULT_POLICY))
    trust_domain, signing_keys = check_trust_domain(trust_domain), signing_keys or {}
    names = [] if authority_only else list(files.policy.principals)
    if not signing_keys.keys() <= {AUTHORITY, *names}:
        raise InputError("a signing key is given as NAME=URL, where NAME is a principal of the policy that gets keys")
    urls = [url for place in (wrapping_key, ca_key, *signing_keys.values()) if (url := next_place(place, None))]
    if len(set(urls)) < len(urls):
        raise InputError("two keys have the same URL; give each a name of its own")
    with new_home(Path(home)) as scratch:
        authority = Authority.create(time.time(), trust_domain, ca_key)
        # The authority's own keys come first, since they sign the log that records all the rest.
        own = KeyRequest.from_bytes(make_keys(Folder.within(scratch, AUTHORITY), signing_keys.get(AUTHORITY)))
        authority.enrol(own)
        authority.sign(time.time())
        vault.save(scratch, WrappingKey.create(scratch, wrapping_key), authority)
        write_file(scratch / SETTINGS, TEMPLATE.encode())
        copy_policy(files, scratch)
        requests: dict[str, bytes] = {}
        folders = [Folder.within(scratch, name) for name in names]
        each_folder(
            folders, lambda folder: requests.update({folder.name: make_keys(folder, signing_keys.get(folder.name))})
        )
        with AuthorityAdmin(scratch) as admin, admin.changing() as change:
            change.deliver(own)
            for name in names:
                change.enrol(name, KeyRequest.from_bytes(requests[name]))
            change.follow(files)
            change.sign_anyway = True
