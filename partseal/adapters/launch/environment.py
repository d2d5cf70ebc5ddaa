"""The variables that point an agent's SDKs at its edge, and leave it no provider's key."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from partseal.adapters.launch.providers import PROVIDERS
from partseal.custody.urls import PIN_VARIABLE, TOKEN_VARIABLE
from partseal.model.errors import InputError
from partseal.node.services import keys_of
from partseal.settings.config import Config
from partseal.settings.values import split_address

_VENDORS = (
    "AI21|ANTHROPIC|AZURE|AZURE_AI|CEREBRAS|CLAUDE|CO|COHERE|DASHSCOPE|DEEPINFRA|DEEPSEEK|FIREWORKS|GEMINI|GOOGLE_GENAI|"
    "GOOGLE_GENERATIVE_AI|GROQ|HUGGINGFACE|HUGGINGFACEHUB|LITELLM|LLAMA|MISTRAL|MOONSHOT|NVIDIA|OLLAMA|OPENAI|"
    "OPENROUTER|PALM|PERPLEXITY|PERPLEXITYAI|REPLICATE|SAMBANOVA|TOGETHER|TOGETHERAI|VOYAGE|WRITER|XAI"
)
_CREDENTIAL = re.compile(
    rf"(\w*_)?(OPENAI|ANTHROPIC|GEMINI)_(\w+_)?(KEY|TOKEN|SECRET|HEADERS)(_\w+)?"
    rf"|({_VENDORS})_(\w+_)?(API_KEY|API_TOKEN|AUTH_TOKEN|OAUTH_TOKEN)"
    r"|GOOGLE_API_KEY|GOOGLE_GENAI_ACCESS_TOKEN|AWS_BEARER_TOKEN_BEDROCK|HF_TOKEN",
    re.IGNORECASE,
)
_NO_CREDENTIAL = ("OPENAI_WEBHOOK_SECRET", "ANTHROPIC_WEBHOOK_SIGNING_KEY")  # they verify what comes in
_TO_VERTEX = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE")  # with these, the base URL is not used
_DISTINCTIVE = 12  # a shorter key, such as "ollama", may be part of another value by chance
# Frameworks upload traces with whole prompts in them, whatever the base URL is.
_NO_PROMPTS_IN_TRACES = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    **{f"{name}_TRACING{suffix}": "false" for name in ("LANGSMITH", "LANGCHAIN") for suffix in ("", "_V2")},
    "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS": "false",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "false",
}
# For a plain WebSocket, the SDKs' library takes any of these.
_PROXIES = tuple(f"{scheme}_proxy" for scheme in ("http", "https", "all", "ws", "wss", "socks"))
_OPT_IN = "OTEL_SEMCONV_STABILITY_OPT_IN"
# By default `opentelemetry-instrument` exports over OTLP, and instruments nothing if that exporter is not installed.
_NO_EXPORTERS = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}


def agent_environment(
    config: Config, token: str, inherited: Mapping[str, str], *, every_sdk: bool = False
) -> dict[str, str]:
    """Return the agent's whole environment. The first service of each dialect gets that SDK's variables.

    With `every_sdk`, one that has no service is pointed at the edge too, which refuses it. Otherwise an agent that
    finds a key elsewhere, as in a .env file, would call that provider unguarded.
    """
    variables = (PIN_VARIABLE, TOKEN_VARIABLE, *(each.key_env for each in config.services.values()))
    keys = [key.read() for key in keys_of(config).values()]
    environment = {
        name: value
        for name, value in inherited.items()
        if (name in _NO_CREDENTIAL or not _CREDENTIAL.fullmatch(name))
        and name not in variables
        and not any(key in value for key in keys if len(key) >= _DISTINCTIVE)
    }
    edge = f"http://{config.outbound_listen}"
    environment |= {"PARTSEAL_OUTBOUND_URL": edge, "PARTSEAL_AGENT_TOKEN": token}
    urls = {name: f"{edge}/to/{quote(name, safe='')}" for name in (*config.services, *config.peers, *config.routes)}
    named: dict[str, str] = {}
    for name, url in urls.items():
        variable = "PARTSEAL_URL_" + re.sub(r"\W", "_", name.upper())
        if named.setdefault(variable, name) != name:
            raise InputError(f'"{named[variable]}" and "{name}" would share the variable {variable}: rename one')
        environment[variable] = url
    for dialect, provider in PROVIDERS.items():
        service = next((name for name, each in config.services.items() if each.dialect == dialect), None)
        if service or every_sdk:
            url = urls[service] if service else f"{edge}/to/{dialect}"
            environment |= {variable: url + path for variable, path in provider.url_variables.items()}
        if service:
            # Google's SDK warns if it finds both of its key variables, but other clients each read only one.
            had = [each for each in (*provider.key_variables, *provider.bearer_variables) if inherited.get(each)]
            environment |= dict.fromkeys(
                had if config.services[service].key_env in had else provider.key_variables, token
            )
            for variable in _TO_VERTEX if dialect == "gemini" else ():
                environment.pop(variable, None)
    environment = _NO_EXPORTERS | environment | _NO_PROMPTS_IN_TRACES
    # Strands leaves content out of its spans if it finds this list of exceptions, and takes the first such list.
    environment[_OPT_IN] = ",".join(filter(None, ["gen_ai_unredacted_attributes=", environment.get(_OPT_IN)]))
    if any(name.lower() in _PROXIES for name in environment):
        # Or the SDKs would hand their unfiltered calls to the proxy.
        exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
        host = split_address(config.outbound_listen or "")[0]
        environment |= dict.fromkeys(
            ("no_proxy", "NO_PROXY"), "*" if exempt == "*" else f"{exempt},{host}" if exempt else host
        )
    return environment
