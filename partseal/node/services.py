"""The services that this node's agent may call. Their real keys are added here, and the agent never has them."""

from importlib import import_module

from yarl import URL

from partseal.node.exchange import Answer
from partseal.node.links import Links
from partseal.protocols.conversations import Conversations
from partseal.protocols.messages import HttpRequest, Limits
from partseal.protocols.service import ServiceCodec
from partseal.settings.config import Config

_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}
_A2A = ("a2a", "multimodal", "legacy")


class Services:
    """A node that stands in front of a server has a codec under its own name too."""

    def __init__(self, config: Config, limits: Limits, links: Links) -> None:
        self._config, self._links = config, links
        self.conversations = Conversations()
        self._codecs = {name: _codec(each.dialect, limits, each.routes) for name, each in config.services.items()}
        if config.upstream_dialect not in _A2A:
            self._codecs[config.name] = _codec(config.upstream_dialect, limits, config.upstream_routes)

    def codec(self, name: str) -> ServiceCodec | None:
        return self._codecs.get(name)

    async def ask(self, name: str, request: HttpRequest, caller: str) -> Answer:
        service = self._config.services[name]
        if service.key_file is not None:
            key = service.key_file.read_text().strip()
            header = service.key_header or _KEY_HEADERS.get(service.dialect, "authorization")
            request.headers[header] = f"Bearer {key}" if header == "authorization" else key
        url = URL(f"{service.url}{'' if request.target == '/' else request.target}", encoded=True)
        return await self._links.send(request.method, url, request.headers, request.body, None)

    async def close(self) -> None:
        pass


def _codec(dialect: str, limits: Limits, routes: list[str]) -> ServiceCodec:
    """A node loads only the codecs that it uses."""
    codec: ServiceCodec = import_module(f"partseal.protocols.{dialect}.codec").Codec(limits, tuple(routes))
    return codec
