"""Run a parser of untrusted files in a process that holds no key, and can reach no key, process or network."""

from partseal.sandbox.calls import call, hide, is_unsafe, require

__all__ = ["call", "hide", "is_unsafe", "require"]
