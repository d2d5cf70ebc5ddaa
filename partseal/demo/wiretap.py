"""A routing node that keeps every byte that it is given, as a dishonest one could. It runs the real gateway.

Run as `python -m partseal.demo.wiretap CONFIG FOLDER`. Each call's request and reply become files in FOLDER.
"""

import itertools
import sys
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from partseal.adapters.asgi import Receive, Scope, Send
from partseal.adapters.gateway import Gateway
from partseal.adapters.server.serving import serve
from partseal.settings.config import load_config


def main(settings: Path, folder: Path) -> None:
    config = load_config(settings)
    gateway, numbers = Gateway(config), itertools.count()
    folder.mkdir(parents=True, exist_ok=True)

    def keep(name: str, message: MutableMapping[str, Any]) -> None:
        with (folder / name).open("ab") as file:
            file.write(message.get("body", b""))

    async def tapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await gateway(scope, receive, send)
        number = next(numbers)

        async def receiving() -> MutableMapping[str, Any]:
            keep(f"{number:03}.request", message := await receive())
            return message

        async def sending(message: MutableMapping[str, Any]) -> None:
            keep(f"{number:03}.reply", message)
            await send(message)

        return await gateway(scope, receiving, sending)

    serve(tapped, config)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
