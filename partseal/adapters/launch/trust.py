"""Have an agent trust its edge's certificate. Google's client opens a Live session only over TLS, whatever its URL."""

import ssl
from collections.abc import Mapping
from pathlib import Path

import certifi

from partseal.identity import tls
from partseal.keys.home import Folder
from partseal.keys.keyfiles import update_file
from partseal.settings.config import Config


def trust_in_edge(config: Config, folder: Folder, environment: Mapping[str, str]) -> dict[str, str]:
    """Return `SSL_CERT_FILE`, for a file with the authorities that the agent had, and the node's own.

    Without that variable a Live session fails and nothing else does, so it is left out where it cannot be made.
    """
    own = environment.get("SSL_CERT_FILE")
    # Some clients would take the file in place of a folder that the user has named.
    if all(each.dialect != "gemini" for each in config.services.values()) or (
        "SSL_CERT_DIR" in environment and not own
    ):
        return {}
    had = [own] if own else filter(None, [ssl.get_default_verify_paths().cafile, certifi.where()])
    bundle = folder.path.absolute() / "agent-trust.pem"
    try:
        update_file(bundle, b"\n".join(Path(each).read_bytes() for each in (*had, tls.files_of(config, folder).ca)))
    except OSError:
        return {}
    return {"SSL_CERT_FILE": str(bundle)}
