"""All the checks, in order."""

from partseal.adapters.doctor import keys, stores
from partseal.adapters.doctor.exposure import exposure
from partseal.adapters.doctor.findings import Finding, fault
from partseal.adapters.doctor.neighbours import neighbours
from partseal.adapters.doctor.policy import policy
from partseal.keys.home import Folder
from partseal.model.errors import PartsealError
from partseal.settings.config import Config


async def examine(config: Config) -> list[Finding]:
    try:
        folder = Folder.find(config.home, config.name)
        roster = folder.roster()
    except PartsealError as error:
        advice = "check `home` and `as`; if they are right, put the folder back from a backup"
        return [fault("keys", error, advice), *keys.service_keys(config), *exposure(config)]
    return [
        *keys.own_keys(config, folder, roster),
        *keys.service_keys(config),
        *keys.certificate(config, folder, roster),
        *keys.secrecy(config, folder),
        *keys.clock(config, roster),
        *[each async for each in policy(config, folder)],
        *stores.audit(config, folder),
        *[each async for each in stores.state(config, folder)],
        *[each async for each in neighbours(config, folder, roster)],
        *exposure(config),
    ]
