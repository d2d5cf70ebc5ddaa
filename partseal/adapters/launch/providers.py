"""The model providers, and the variables from which their SDKs take an address and a key."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import ValidationError

from partseal.model.errors import InputError
from partseal.settings.config import Service


class Provider(NamedTuple):
    """Of several variables that are set, the first counts."""

    url: str
    url_variables: Mapping[str, str]  # each with the path that its value has beyond the service's `url`
    key_variables: tuple[str, ...]
    bearer_variables: tuple[str, ...] = ()  # a key that goes in `Authorization`, where that is not the usual header


# By dialect, which is also the name of the service. The `_API_BASE` variables are LiteLLM's and LangChain's.
PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1", {"OPENAI_BASE_URL": "", "OPENAI_API_BASE": ""}, ("OPENAI_API_KEY",)
    ),
    "anthropic": Provider(
        "https://api.anthropic.com",
        {"ANTHROPIC_BASE_URL": "", "ANTHROPIC_API_BASE": "", "ANTHROPIC_API_URL": ""},
        ("ANTHROPIC_API_KEY",),
        ("ANTHROPIC_AUTH_TOKEN",),
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com",
        {"GOOGLE_GEMINI_BASE_URL": "", "GEMINI_BASE_URL": "", "GEMINI_API_BASE": "/v1beta"},
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ),
}


def find_providers(environment: Mapping[str, str]) -> dict[str, Service]:
    """Return a service for each provider that has a key or a base URL set. It names the key's variable, not the key."""
    stated = {name: value.strip() for name, value in environment.items() if value.strip()}
    found = {}
    for dialect, provider in PROVIDERS.items():
        base = next((name for name in provider.url_variables if name in stated), None)
        key = next((name for name in (*provider.key_variables, *provider.bearer_variables) if name in stated), None)
        if not (base or key):
            continue
        url = stated[base].rstrip("/").removesuffix(provider.url_variables[base]) if base else provider.url
        header = "authorization" if key in provider.bearer_variables else None
        try:
            found[dialect] = Service.model_validate(
                {"dialect": dialect, "url": url, "key-env": key, "key-header": header}
            )
        except ValidationError as error:
            raise InputError(f"{base}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    return found
