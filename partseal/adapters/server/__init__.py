"""Serving an ASGI app as a principal."""
