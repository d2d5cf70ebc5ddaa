"""Envoy and OPA, set up as the gateway's rival: the same TLS, and one question to OPA for each request and reply.

The rival does less than the gateway. It has no replay protection, task ownership or decision log, does not validate
A2A, and looks at neither metadata nor encoded text. Stock OPA has no Envoy plug-in, and ext_authz never sees a reply,
so a Lua filter asks over connections that stay open. It does not parse the body.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from partseal.keys.home import Folder
from partseal.model.errors import InputError

_FOLDERS = [Path(__file__).parents[1] / ".tools" / "bin", Path(sys.executable).parent, *os.get_exec_path()]
_TYPE = "type.googleapis.com/envoy.extensions."
_LUA = """
local function allowed(handle, direction, sender, recipient)
  local body = handle:body()
  local question = '{"input":{"direction":"' .. direction .. '","sender":"' .. sender .. '","recipient":"'
    .. recipient .. '","body":' .. body:getBytes(0, body:length()) .. '}}'
  local headers = {[":method"] = "POST", [":path"] = "/v1/data/a2a/allow", [":authority"] = "opa"}
  local _, answer = handle:httpCall("opa", headers, question, 60000)
  return answer == '{"result":true}\\n'
end

local function caller(handle)
  return handle:streamInfo():downstreamSslConnection():uriSanPeerCertificate()[1]:match("[^/]+$")
end

function envoy_on_request(handle)
  if not allowed(handle, "request", caller(handle), "NODE") then
    handle:respond({[":status"] = "403"}, "denied")
  end
end

function envoy_on_response(handle)
  if handle:headers():get(":status") == "200" and not allowed(handle, "reply", "NODE", caller(handle)) then
    handle:headers():replace(":status", "403")
    handle:headers():replace("content-length", handle:body():setBytes("denied"))
  end
end
"""

_TEXT = {"level": 1, "readers": [], "filter": r"(?i)project\s*nightingale|\b\d{3}[- ]\d\d[- ]\d{4}\b"}
_FINANCIAL = {"category": "financial", "level": 3, "readers": ["org:mercy", "role:billing"]}
_DATA = {
    "principals": {
        "intake": {"clearance": 3, "attributes": {"org:mercy": True, "role:intake": True}},
        "physician": {"clearance": 3, "attributes": {"org:mercy": True, "role:clinician": True}},
    },
    "declarations": {
        "text/plain": [_TEXT, _FINANCIAL],
        "application/json": [_TEXT, _FINANCIAL],
        "image/png": [{"level": 1, "readers": []}],
        "image/jpeg": [{"level": 1, "readers": []}],
    },
    "signatures": {"image/png": "iVBORw0KGgo", "image/jpeg": "/9j/"},
}


def opa_command(folder: Path, port: int) -> list:
    (folder / "data.json").write_text(json.dumps(_DATA))
    options = ["--server", "--addr", f"127.0.0.1:{port}", "--log-level", "error", "--disable-telemetry"]
    return [_program("opa"), "run", *options, Path(__file__).with_suffix(".rego"), folder / "data.json"]


def envoy_command(folder: Path, node: Folder, port: int, agent_port: int, opa_port: int, workers: int) -> list:
    tls = {
        "@type": _TYPE + "transport_sockets.tls.v3.DownstreamTlsContext",
        "require_client_certificate": True,
        "common_tls_context": {
            "tls_params": {"tls_minimum_protocol_version": "TLSv1_3", "tls_maximum_protocol_version": "TLSv1_3"},
            "tls_certificates": [
                {"certificate_chain": {"filename": str(node.cert)}, "private_key": {"filename": str(node.key)}}
            ],
            "validation_context": {"trusted_ca": {"filename": str(node.ca)}},
        },
    }
    lua = {"@type": _TYPE + "filters.http.lua.v3.Lua"}
    lua["default_source_code"] = {"inline_string": _LUA.replace("NODE", node.name)}
    route = {"match": {"prefix": "/"}, "route": {"cluster": "agent"}}
    http = {
        "@type": _TYPE + "filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "agent",
        "route_config": {"virtual_hosts": [{"name": "agent", "domains": ["*"], "routes": [route]}]},
        "http_filters": [
            {"name": "lua", "typed_config": lua},
            {"name": "router", "typed_config": {"@type": _TYPE + "filters.http.router.v3.Router"}},
        ],
    }
    chain = {
        "transport_socket": {"name": "tls", "typed_config": tls},
        "filters": [{"name": "http", "typed_config": http}],
    }
    resources = {
        "listeners": [{"address": _address(port), "filter_chains": [chain]}],
        "clusters": [_cluster("agent", agent_port), _cluster("opa", opa_port)],
    }
    (folder / "envoy.json").write_text(json.dumps({"static_resources": resources}))
    options = ["--concurrency", workers, "--disable-hot-restart", "--log-level", "error"]
    return [_program("envoy"), "-c", folder / "envoy.json", *options]


def _cluster(name: str, port: int) -> dict:
    endpoints = [{"lb_endpoints": [{"endpoint": {"address": _address(port)}}]}]
    return {"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}}


def _address(port: int) -> dict:
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def _program(name: str) -> str:
    if found := shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS))):
        return found
    raise InputError(f"the row `envoy` needs the program {name}")
