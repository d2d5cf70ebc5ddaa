"""The file behind `audit serve --sign-in`: the page's address and certificate, and its OpenID Connect provider."""

from pathlib import Path

from pydantic import Field, field_validator
from yarl import URL

from partseal.settings import values as kinds
from partseal.settings.config import Issuer


class SignInSettings(Issuer):
    """The provider is an issuer like a node's, whose ID tokens have the client's id as their audience."""

    url: kinds.IssuerUrl = Field(alias="issuer")
    audience: kinds.Word = Field(alias="client-id", min_length=1)
    client_secret_file: kinds.File | None = None
    scopes: kinds.Listed[str] = Field(default=[])
    public_url: kinds.HttpsUrl
    cert: kinds.File
    key: kinds.File

    @field_validator("public_url")
    @classmethod
    def _check_public_url(cls, url: str) -> str:
        if URL(url).path != "/":
            raise ValueError("give only the host and port, with no path")
        return str(URL(url).origin())


def load_sign_in(path: Path) -> SignInSettings:
    """Return the settings, with their paths starting at the file's folder, or raise InputError."""
    from partseal.policy.source import read_yaml

    settings = read_yaml(path).validate(SignInSettings)
    paths: dict[str, object] = {name: path.parent / value for name, value in settings if isinstance(value, Path)}
    if settings.keys and not kinds.is_url(settings.keys):
        paths["keys"] = str(path.parent / settings.keys)
    return settings.model_copy(update=paths)
