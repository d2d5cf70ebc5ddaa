"""`partseal init`: a new authority, and a folder for each principal in a policy."""

import time
from pathlib import Path

import partseal.policy
from partseal.crypto.authority import Authority
from partseal.crypto.certificates import TRUST_DOMAIN, check_trust_domain
from partseal.crypto.enrolment import KeyRequest
from partseal.crypto.roster import AUTHORITY
from partseal.keys.authority import vault
from partseal.keys.authority.change import copy_policy, make_keys
from partseal.keys.authority.operations import AuthorityAdmin, new_home
from partseal.keys.authority.publishing import each_folder
from partseal.keys.authority.settings import SETTINGS, TEMPLATE
from partseal.keys.authority.wrapping import WrappingKey
from partseal.keys.home import Folder
from partseal.keys.keyfiles import write_file
from partseal.policy.in_force import PolicyFiles

DEFAULT_POLICY = Path(partseal.policy.__file__).with_name("starters") / "health-care.yaml"


def create_home(home: Path, policy: Path | None = None, trust_domain: str = TRUST_DOMAIN) -> None:
    """Make a working set-up for a policy's principals. It overwrites nothing, and on failure leaves nothing."""
    files = PolicyFiles.read(Path(policy or DEFAULT_POLICY))
    authority = Authority.create(time.time(), check_trust_domain(trust_domain))
    with new_home(Path(home)) as scratch:
        # The authority's own keys come first, since they sign the log that records all the rest.
        own = KeyRequest.from_bytes(make_keys(Folder.within(scratch, AUTHORITY)))
        authority.enrol(own)
        authority.sign(time.time())
        vault.save(scratch, WrappingKey.create(scratch), authority)
        write_file(scratch / SETTINGS, TEMPLATE.encode())
        copy_policy(files, scratch)
        requests: dict[str, bytes] = {}
        folders = [Folder.within(scratch, name) for name in files.policy.principals]
        each_folder(folders, lambda folder: requests.update({folder.name: make_keys(folder)}))
        with AuthorityAdmin(scratch) as admin, admin.changing() as change:
            change.deliver(own)
            for name in files.policy.principals:
                change.enrol(name, KeyRequest.from_bytes(requests[name]))
            change.follow(files)
            change.sign_anyway = True
