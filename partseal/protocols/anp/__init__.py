"""The Agent Network Protocol: description documents, JSON-RPC methods, and its messaging profiles."""
