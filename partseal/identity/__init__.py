"""Who is calling: a certificate, one that a proxy passes on, or an access token."""

from partseal.identity.authenticator import Authenticator, Caller

__all__ = ["Authenticator", "Caller"]
