"""The authority's settings, from HOME/authority/settings.yaml. The file may be empty or absent."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from yarl import URL

from partseal.crypto.certificates import LOOPBACK, check_host
from partseal.crypto.roster import AUTHORITY
from partseal.model.errors import InputError
from partseal.policy.source import read_yaml
from partseal.settings.egress import proxy_for
from partseal.settings.values import ByName, HttpUrl, Listed, Seconds

SETTINGS = Path(AUTHORITY, "settings.yaml")
TEMPLATE = """\
# The key authority's settings, with their defaults. docs/keys.md explains each.
version: 1

# staleness: 24h
# certificate-life: 90 days
# token-life: 5 min

# The host names in each principal's certificate. Without an entry, they are the loopback names.
# hosts:
#   authority: keys.example.org
"""


def _host(text: str) -> str:
    try:
        return check_host(text.strip())
    except InputError as error:
        raise ValueError(str(error)) from None


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=lambda name: name.replace("_", "-"))

    version: Literal[1] = 1
    staleness: Annotated[Seconds, Field(ge=60)] = 86400
    certificate_life: Annotated[Seconds, Field(ge=600)] = 90 * 86400
    token_life: Annotated[Seconds, Field(ge=1, le=86400)] = 300
    hosts: ByName[Listed[Annotated[str, AfterValidator(_host)]]] = {}
    audiences: Listed[str] = Field(default=["partseal"], min_length=1)
    alert_url: HttpUrl | None = Field(default=None, repr=False)
    witnesses: Listed[str] = []

    def hosts_of(self, name: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.hosts.get(name, LOOPBACK)))


def load_settings(home: Path) -> Settings:
    path = home / SETTINGS
    settings = read_yaml(path).validate(Settings) if path.exists() else Settings()
    if settings.alert_url:
        proxy_for(URL(settings.alert_url))  # an unusable proxy must show now, and not in an emergency
    return settings
