"""Whether a node could start on its policy, and enforces it."""

from collections.abc import AsyncIterator
from pathlib import Path

from yarl import URL

from partseal.adapters.doctor.findings import Finding, fault, ok, warning
from partseal.keys.home import Folder
from partseal.model.errors import PartsealError
from partseal.node import parsers
from partseal.policy.bundle import LivePolicy
from partseal.policy.in_force import InForce, PolicyFiles
from partseal.policy.lookalikes import lookalikes
from partseal.settings.config import Config
from partseal.settings.egress import proxy_for
from partseal.settings.values import is_url


async def policy(config: Config, folder: Folder) -> AsyncIterator[Finding]:
    if config.shadow:
        yield warning("policy", "shadow mode lets through what the policy denies", "take `shadow` out to enforce it")
    location = config.policy or str(folder.policy)
    try:
        # With no folder to keep its version in, it writes nothing.
        proxy = proxy_for(URL(location)) if is_url(location) else None
        live = await LivePolicy.start(location, bundle_key=config.bundle_key, proxy=proxy)
        await live.close()
        record = InForce(Path(location), [*filter(None, (folder.home, folder.path))])
        waiting = [] if config.bundle_key or is_url(location) else record.waiting(PolicyFiles.read(record.source))
    except PartsealError as error:
        yield fault("policy", error, "mend it; `partseal policy check` shows each error of a file")
        return
    loaded = live.engine.policy
    if missing := [name for name in (folder.name, *config.services, *config.peers) if name not in loaded.principals]:
        yield fault("policy", f"it has no principal {', '.join(missing)}", "add each under `principals`")
    elif waiting:
        advice = f"see all with `partseal policy apply --home {config.home}`, and take it with --yes"
        yield warning("policy", f"an edit is not in force, since it weakens the policy: {waiting[0]}", advice)
    else:
        yield ok("policy", f"it is valid, with {len(loaded.principals)} principals")
    for each in lookalikes(loaded):
        yield warning("policy", f"{each.file}:{each.line}: {each.cause}", "type it as you mean it")
    try:
        parsers.prepare(config, loaded)
    except PartsealError as error:
        yield fault("policy", error, "the node does not start until that is done")
