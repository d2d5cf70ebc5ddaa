"""Serving an app that has partseal's middleware in it."""

import os
from pathlib import Path
from typing import Any

from partseal.adapters.asgi import App
from partseal.adapters.server import serving
from partseal.settings.config import load_config


def serve(
    app: App,
    *,
    home: str | os.PathLike[str] | None = None,
    name: str | None = None,
    listen: str | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> None:
    """Serve `app` at HOST:PORT with TLS 1.3 and client certificates, until SIGTERM or SIGINT.

    Plain uvicorn tells an app nothing of the client's certificate; this does. It enforces nothing by itself: that is
    PartsealMiddleware's work. Raises InputError if the app cannot start.
    """
    serving.serve(app, load_config(Path(config) if config else None, home=home, name=name, listen=listen, **settings))
