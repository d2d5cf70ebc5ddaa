"""Real nginx and real Envoy in front of a test network, each on the configuration that examples/ ships."""

import asyncio
import re
import warnings
from contextlib import asynccontextmanager

from partseal.adapters.server import lifespan
from partseal.settings.config import load_config
from tests.support.network import Agent
from tests.support.programs import ROOT, program, serving

EXAMPLES = ROOT / "examples"


def port_of(url):
    return int(url.rpartition(":")[2])


def copy_example(name, folder, ports, changes=()):
    """Copy an example into `folder` with other ports, and with each (old, new) of `changes`."""
    content = (EXAMPLES / name).read_text().replace("examples/", "./")
    for old, new in changes:
        assert old in content
        content = content.replace(old, new)
    (folder / name).write_text(re.sub(r"\b(8443|8444|9000)\b", lambda found: str(ports[int(found[0])]), content))
    return folder / name


def nginx_command(config):
    return [program("nginx"), "-p", config.parent, "-c", config, "-e", "stderr"]


def envoy_command(config):
    return [program("envoy"), "-c", config, "--concurrency", 1, "--disable-hot-restart", "--log-level", "error"]


@asynccontextmanager
async def running(command, port, folder):
    """Like `serving`, but the nodes in this event loop go on while the program starts and stops."""
    server = serving(command, port, cwd=folder)
    await asyncio.to_thread(server.__enter__)
    try:
        yield
    finally:
        await asyncio.to_thread(server.__exit__, None, None, None)


def ports_of(net):
    names = {8443: "proxy", 8444: "radiologist", 9000: "radiologist-agent"}
    return {usual: port_of(net.url(name)) for usual, name in names.items()}


def settings_of(net, example):
    """Return the settings in an example's node file that say how it stands behind its proxy."""
    config = load_config(copy_example(example, net.home.parent, ports_of(net)), home=net.home)
    return {"public_url": config.public_url, "identity": {"proxies": dict(config.identity.proxies)}}


async def behind_nginx(net, agent=None, *, changes=(), **settings):
    """Start the radiologist's agent, its edge and nginx. Callers go to `net.url("proxy") + "/radiology"`."""
    agent = await net.edge("radiologist", agent, **settings_of(net, "nginx.node.yaml") | settings)
    await _start_proxy(net, nginx_command, "nginx.conf", changes)
    return agent


async def behind_envoy(net, agent=None, *, changes=(), listeners=None, principal="core-gateway", **settings):
    """Start the radiologist's agent, Envoy and its external processor. Callers go to `net.url("proxy")`."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from Envoy's generated models
        from partseal.adapters.envoy.listener import GrpcListener
        from partseal.adapters.envoy.processor import ExternalProcessor

    agent = agent or Agent()
    await net.serve("radiologist-agent", agent)
    settings = settings_of(net, "envoy.node.yaml") | settings
    config = load_config(home=net.home, name="radiologist", ext_proc=True, **settings)
    processor = net.gateways["radiologist"] = ExternalProcessor(config)
    await net.keep("radiologist", lifespan.running(processor))

    def listener(*arguments):
        made = GrpcListener(*arguments)
        if listeners is not None:
            listeners.append(made)
        return made

    await net.serve("radiologist", processor, net.server_tls("radiologist"), listener)
    copy_example("envoy.secret.yaml", net.home.parent, {}, [("core-gateway", principal)])
    await _start_proxy(net, envoy_command, "envoy.yaml", changes)
    return agent


async def _start_proxy(net, command, example, changes):
    ports = ports_of(net)
    config = copy_example(example, net.home.parent, ports, changes)
    await net.keep("proxy", running(command(config), ports[8443], config.parent))
