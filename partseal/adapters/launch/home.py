"""The home that `partseal run` makes for itself: a starter policy, settings, and no provider's key."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from partseal.adapters.launch.providers import find_providers
from partseal.keys.authority.founding import DEFAULT_POLICY, create_home
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder, has_vault, is_home
from partseal.keys.keyfiles import new_folder, update_file, write_file
from partseal.keys.renewal import certificate_due
from partseal.model.errors import InputError
from partseal.policy.in_force import InForce, PolicyFiles
from partseal.policy.language import Policy
from partseal.settings.config import Config, Service, load_config
from partseal.settings.values import is_url

HOME = Path(".partseal")
SETTINGS = "settings.yaml"  # the user's
PROVIDERS = "providers.yaml"  # what the last run found, for the commands that run without its variables

_AGENT = "agent"
_SETTINGS = f"""\
# The settings of `partseal run`. Providers come from the environment, unless a service here has their dialect.
home: .
as: {_AGENT}

# Record what the policy would refuse, and let it through. `partseal policy suggest` then drafts a policy.
# shadow: true

# More models and tools. Each must also be a principal in policy.yaml. The agent finds this one in PARTSEAL_URL_FILES.
# services:
#   files: {{dialect: mcp, command: [python, files_server.py], cwd: ..}}
"""
_NO_PROVIDER = """\
no model provider was found: export OPENAI_API_KEY, ANTHROPIC_API_KEY or GEMINI_API_KEY
  for a local model, export OPENAI_BASE_URL; for keys in a .env file, first run `set -a; . ./.env; set +a`"""


def own_home(config: Path | None, home: Path | None, name: str | None) -> Path | None:
    """Return the home of `partseal run` that these options mean, made or not, or None if they mean another set-up."""
    if config is not None:
        return config.parent if config.name == SETTINGS and (config.parent / PROVIDERS).exists() else None
    place = home or HOME
    if (place / PROVIDERS).exists():
        return place
    return None if name or os.environ.get("PARTSEAL_AS") or (home and _is_taken(home)) else place


def find_settings(config: Path | None, home: Path | None, name: str | None) -> Config:
    """Return the settings that the options name. By default they are those that `partseal run` last ran with here."""
    if (place := own_home(config, home, name)) is None:
        return load_config(config, home=home, name=name)
    if not (place / PROVIDERS).exists():
        raise InputError(f"`partseal run` has made no set-up in {place}; name one with --config, or --home and --as")
    found = load_config(place / PROVIDERS, home=place, name=_AGENT).services
    return _with_providers(load_config(place / SETTINGS, home=place, name=name), found)


def prepare(home: Path, name: str | None) -> tuple[Config, bool]:
    """Return the settings with this environment's providers, and whether the home had to be made."""
    found = find_providers(os.environ)
    if not (found or (home / PROVIDERS).exists()):
        raise InputError(_NO_PROVIDER)
    with _alone(home):
        if is_new := not (home / PROVIDERS).exists():
            _make(home)
        settings = _with_providers(load_config(home / SETTINGS, home=home, name=name), found)
        if not (settings.services or settings.peers or settings.upstream):
            raise InputError(_NO_PROVIDER)
        if not (home / ".gitignore").exists():
            _keep_out_of_git(home)
        _note_providers(home, found)
        folder = Folder.find(home, settings.name)
        if has_vault(home) and certificate_due(folder, folder.roster()):
            with AuthorityAdmin(home) as admin:
                admin.renew_certificates()
    return settings, is_new


def policy_in_force(settings: Config, folder: Folder) -> tuple[Policy | None, list[str]]:
    """Return a started node's policy, and what its file weakens if that waits. A bundle gives None."""
    if settings.bundle_key or is_url(settings.policy or ""):
        return None, []
    source = Path(settings.policy or folder.policy)
    files, waiting = InForce(source, [*filter(None, (folder.home, folder.path))]).take(PolicyFiles.read(source))
    return files.policy, waiting


def _make(home: Path) -> None:
    with new_folder(home) as scratch:
        create_home(scratch, DEFAULT_POLICY.with_name("agent.yaml"))
        _keep_out_of_git(scratch)
        write_file(scratch / SETTINGS, _SETTINGS.encode())
        _note_providers(scratch, {})
    home.chmod(0o700)


def _is_taken(home: Path) -> bool:
    return is_home(home) or Folder(home, "").secrets_file.exists()


def _keep_out_of_git(home: Path) -> None:
    write_file(home / ".gitignore", b"# This folder holds private keys.\n*\n")


def _note_providers(home: Path, found: Mapping[str, Service]) -> None:
    services = {name: each.model_dump(by_alias=True, exclude_defaults=True) for name, each in found.items()}
    text = json.dumps({"version": 1, "services": services}, indent=2)
    update_file(home / PROVIDERS, f"# Each `partseal run` writes this anew. Edit {SETTINGS}.\n{text}\n".encode())


def _with_providers(settings: Config, found: Mapping[str, Service]) -> Config:
    taken = {settings.name, *settings.peers, *settings.services, *(each.dialect for each in settings.services.values())}
    services = settings.services | {name: each for name, each in found.items() if name not in taken}
    return settings.model_copy(update={"services": services})


@contextmanager
def _alone(home: Path) -> Iterator[None]:
    """Lock the folder above, since the home may not exist yet, and a lock file would be left lying there."""
    (above := home.absolute().parent).mkdir(parents=True, exist_ok=True)
    descriptor = os.open(above, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
