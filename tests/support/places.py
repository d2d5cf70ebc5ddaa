"""Each place where partseal plugs in, as a way to reach the radiologist's agent."""

from partseal import PartsealMiddleware
from partseal.adapters.server import lifespan
from tests.support.proxies import behind_envoy, behind_nginx

# "transport" is a sealing client, a routing node and an edge.
PLACES = ["gateway", "middleware", "nginx", "envoy", "transport"]


async def with_middleware(net, app, **settings):
    """Serve an app that gets the radiologist's middleware, and return what is served."""
    if hasattr(app, "add_middleware"):
        app.add_middleware(PartsealMiddleware, home=net.home, name="radiologist", **settings)
    else:
        app = PartsealMiddleware(with_lifespan(app), home=net.home, name="radiologist", **settings)
    await net.keep("radiologist", lifespan.running(app))
    await net.serve("radiologist", app, net.server_tls("radiologist"))
    return app


async def plug_in(net, place, app, **settings):
    """Put `app` behind partseal. Return intake's HTTP client, and the agent's URL for it."""
    if place == "middleware":
        await with_middleware(net, app, **settings)
        url = net.url("radiologist")
    elif place == "nginx":
        await behind_nginx(net, app, **settings)
        url = net.url("proxy") + "/radiology"
    elif place == "envoy":
        await behind_envoy(net, app, **settings)
        url = net.url("proxy")
    else:
        await net.edge("radiologist", app, **settings)
        url = net.url("radiologist")
    if place == "transport":
        await net.gateway("core-gateway", "radiologist")
        return net.sealing("intake", "radiologist", "core-gateway"), "partseal://radiologist"
    return net.plain("intake"), url


def with_lifespan(agent):
    """Return a bare ASGI app as one that middleware can start."""

    async def app(scope, receive, send):
        if scope["type"] != "lifespan":
            return await agent(scope, receive, send)
        for step in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{step}.complete"})
        return None

    return app
