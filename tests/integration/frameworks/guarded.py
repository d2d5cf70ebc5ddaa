"""A framework's agent with partseal's middleware inside it, in the frameworks' own environment.

`python -m tests.integration.frameworks.guarded MODULE HOME PORT ANSWER`.
"""

import asyncio
import importlib
import sys

import partseal

module, home, port, answer = sys.argv[1:]
framework = importlib.import_module(f"{__package__}.{module}")
app = asyncio.run(framework.serve(int(port), [], says=[{"text": answer}]))
app.add_middleware(partseal.PartsealMiddleware, home=home, name="radiologist")
partseal.serve(app, home=home, name="radiologist", listen=f"127.0.0.1:{port}")
