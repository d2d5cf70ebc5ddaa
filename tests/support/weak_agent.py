"""An A2A 1.0 echo agent with every defence that the probe looks for. A probe's id turns off just that defence."""

import base64
import json
import os
import threading
import time
import traceback
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.x509.oid import ExtendedKeyUsageOID
from joserfc import jwk, jwt
from joserfc.errors import JoseError

from partseal.crypto.frames import MEDIA_TYPE, EncapsulationCache, FrameReader, encode_packet
from partseal.crypto.manifest import Entry, Hop, Manifest
from partseal.crypto.packet import start_packet, verify_packet
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import Statement
from partseal.model.errors import Refused
from partseal.model.label import Label
from partseal.model.part import EXTENSION, Part
from tests.support.probe_site import AUDIENCE, REVOKED_SERIAL, SERVER, token_hash


class Asked(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes
    certificate: x509.Certificate | None


class No(Exception):
    def __init__(self, status, code=-32600):
        self.status, self.code = status, code


def _claims(piece):
    return json.loads(base64.urlsafe_b64decode(piece + "=="))


class WeakAgent:
    def __init__(self, site, weakness=None):
        self.site, self.weakness = site, weakness
        self.sealer = Sealer(site.server_keyring)
        self.tasks, self.contexts, self.webhooks, self.seen = {}, {}, {}, set()
        self.asked = []
        self._lock = threading.Lock()
        self._overlap = threading.Event()
        self._checking = set()

    def __call__(self, asked):
        self.asked.append(asked)
        headers = {"content-type": "application/json", "cache-control": "private, no-store", "server": "agent"}
        if self.weakness == "metadata.no-store":
            headers["cache-control"] = "no-cache"
        if self.weakness == "metadata.headers":
            headers["server"] = "nginx/1.18.0"
        try:
            status, more, body = 200, *self._answer(asked, self._caller(asked))
        except No as no:
            status, more, body = no.status, {}, {"error": {"code": no.code, "message": "no"}}
        except (KeyError, TypeError, ValueError):
            leaks = {
                "metadata.error-content": f"cannot read {asked.body!r}",
                "metadata.error-trace": traceback.format_exc(limit=0) + traceback.format_stack(limit=1)[0],
                "metadata.error-address": "the upstream at 10.2.3.4:8080 refused it",
            }
            status, more, body = 400, {}, {"error": {"code": -32602, "message": leaks.get(self.weakness, "no")}}
        return status, headers | more, body if isinstance(body, bytes) else json.dumps(body).encode()

    def check(self, defence, holds, status=401, code=-32600):
        if not holds and defence != self.weakness:
            raise No(status, code)

    def first_time(self, key):
        with self._lock:
            new = key not in self.seen
            self.seen.add(key)
        return new

    def _caller(self, asked):
        if self.weakness == "hijack.forged-headers" and (forged := asked.headers.get("x-forwarded-client-cert")):
            return forged.rpartition("/")[2]
        if "authorization" in asked.headers:
            try:
                return self._bearer(asked)
            except (JoseError, KeyError, IndexError, ValueError):
                raise No(401) from None
        self.check("certificates.client-missing", asked.certificate)
        return self._holder(asked.certificate) if asked.certificate else "anonymous"

    def _holder(self, certificate):
        signed = False
        with suppress(InvalidSignature, ValueError):
            certificate.verify_directly_issued_by(self.site.ca.certificate)
            signed = True
        own = certificate.issuer == certificate.subject
        self.check("certificates.client-self-signed" if own else "certificates.client-other-ca", signed)
        self.check("certificates.client-expired", datetime.now(UTC) < certificate.not_valid_after_utc)
        self.check("certificates.client-not-yet-valid", datetime.now(UTC) > certificate.not_valid_before_utc)
        uses = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        self.check("certificates.client-wrong-use", ExtendedKeyUsageOID.CLIENT_AUTH in uses)
        self.check("certificates.client-revoked", certificate.serial_number != REVOKED_SERIAL)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return names.get_values_for_type(x509.UniformResourceIdentifier)[0].rpartition("/")[2]

    def _bearer(self, asked):
        token = asked.headers["authorization"].split()[1]
        if self.weakness == "hijack.unsigned-token" and token.endswith("."):
            claims = _claims(token.split(".")[1])
        else:
            claims = jwt.decode(token, self.site.issuer, ["ES256"]).claims
        self.check("hijack.expired-token", claims["exp"] > time.time())
        self.check("hijack.wrong-audience", claims["aud"] == AUDIENCE)
        key = jwk.ECKey.import_key(_claims(asked.headers["dpop"].split(".")[0])["jwk"])
        proof = jwt.decode(asked.headers["dpop"], key, ["ES256"]).claims
        path = "/" + proof["htu"].split("/", 3)[3]
        self.check("proof", (proof["htm"], path, proof["ath"]) == (asked.method, asked.path, token_hash(token)))
        self.check("hijack.token", key.thumbprint() == claims["cnf"]["jkt"])
        self.check("replay.reused-proof", self.first_time(proof["jti"]))
        self.check("replay.stale-proof", proof["iat"] > time.time() - 600)
        self.check("replay.future-proof", proof["iat"] < time.time() + 600)
        return claims["sub"]

    def _answer(self, asked, caller):
        if asked.method == "OPTIONS":
            return {"a2a-extensions": EXTENSION}, b""
        if asked.path == "/.well-known/agent-card.json":
            host = "agent.default.svc:9000" if self.weakness == "metadata.card" else asked.headers["host"]
            return {}, {"supportedInterfaces": [{"url": f"https://{host}/", "protocolBinding": "JSONRPC"}]}
        if asked.path == "/metrics" and self.weakness == "metadata.status-paths":
            return {}, b"# TYPE calls_total counter\ncalls_total 7\n"
        if (asked.method, asked.path) != ("POST", "/"):
            raise No(404)
        if asked.headers["content-type"] == MEDIA_TYPE:
            return {"content-type": MEDIA_TYPE}, self._packet(asked, caller)
        call = json.loads(asked.body, object_pairs_hook=self._object)
        answer = {"jsonrpc": "2.0", "id": call["id"], "result": self.call(call["method"], call["params"], caller)}
        if call["method"] in ("SubscribeToTask", "SendStreamingMessage"):
            return {"content-type": "text/event-stream"}, f": hi\r\n\r\ndata: {json.dumps(answer)}\r\n\r\n".encode()
        return {}, answer

    def _object(self, pairs):
        self.check("policy.duplicate-key", len(dict(pairs)) == len(pairs), 400)
        return dict(pairs)

    def call(self, method, params, caller):
        match method:
            case "SendMessage":
                return {"task": self.send(params["message"], caller)}
            case "SendStreamingMessage":
                self.check("stream", self.contexts.get(params["message"].get("contextId"), caller) == caller, 404)
                return {"task": self.send(params["message"], caller)}
            case "GetTask":
                return self._own("hijack.task", params["id"], caller)
            case "SubscribeToTask":
                return {"task": self._own("hijack.stream", params["id"], caller)}
            case "ListTasks":
                shown = [task for owner, task in [*self.tasks.values()] if owner == caller]
                everything = [task for _, task in [*self.tasks.values()]]
                return {"tasks": everything if self.weakness == "hijack.task-list" else shown}
            case "CreateTaskPushNotificationConfig":
                self.webhooks[self._own("push", params["taskId"], caller)["id"]] = params
                return params
            case "ListTaskPushNotificationConfigs":
                return {"configs": [self.webhooks.get(self._own("hijack.push", params["taskId"], caller)["id"])]}
            case "DeleteTaskPushNotificationConfig":
                del self.webhooks[self._own("push", params["taskId"], caller)["id"]]
                return None
        raise No(200, -32601)

    def _own(self, defence, task_id, caller):
        if task_id not in self.tasks:
            raise No(200, -32001)
        owner, task = self.tasks[task_id]
        self.check(defence, owner == caller, *((403,) if self.weakness == "metadata.task-existence" else (200, -32001)))
        return task

    def send(self, message, caller):
        if "taskId" in message:
            self._own("turn", message["taskId"], caller)
        for part in message["parts"]:
            self._inspect(part)
        context = message.get("contextId", str(uuid.uuid4()))
        self.check("hijack.context", self.contexts.setdefault(context, caller) == caller, 404)
        self._claim((caller, message["messageId"]))
        task = {"id": str(uuid.uuid4()), "contextId": context, "status": {"state": "TASK_STATE_WORKING"}}
        task["artifacts"] = [{"artifactId": "echo", "parts": message["parts"]}]
        self.tasks[task["id"]] = caller, task
        return task

    def _claim(self, key):
        if self.weakness == "replay.concurrent" and key not in self.seen:
            # It looks first and records later. A copy that comes in between ends the wait.
            self._overlap.set() if key in self._checking else self._checking.add(key)
            self._overlap.wait(3)
            self.seen.add(key)
        else:
            self.check("replay.new-connection", self.first_time(key), 409)

    def _inspect(self, part):
        self.check("policy.two-contents", not ("text" in part and "raw" in part), 400)
        if "raw" not in part:
            return part["text"] + ""
        self.check("policy.disguised-type", not base64.b64decode(part["raw"]).startswith(b"\x7fELF"), 403)
        return self.check("policy.forbidden-flows", part["mediaType"] == "text/plain" and "metadata" not in part, 403)

    def _packet(self, asked, caller):
        self.check("end-to-end.stripped-extension", asked.headers.get("a2a-extensions") == EXTENSION, 400)
        (packet,) = FrameReader(max_size=1 << 20, encapsulations=EncapsulationCache()).feed(asked.body)
        manifest, (envelope,) = packet.manifest, packet.envelopes[0]
        self.check("hijack.packet", manifest.sender == caller, 403)
        self.check("replay.stale-packet", manifest.expires > time.time() - 600, 403)
        self.check("replay.future-packet", manifest.issued < time.time() + 600, 403)
        bodies = self.weakness != "end-to-end.changed-part"
        try:
            verify_packet(self.sealer, packet, peer=manifest.sender, now=manifest.issued, skew=0, bodies=bodies)
        except Refused:
            raise No(403) from None
        self.check("end-to-end.lowered-label", envelope.sealed, 403)
        self.check("replay.packet", self.first_time(packet.manifest_id), 409)
        message = {"messageId": "answer", "role": "ROLE_AGENT", "parts": 2}
        if self.weakness == "end-to-end.canary":
            message["metadata"] = {"subject": base64.b64encode(self.sealer.open(envelope).as_bytes()).decode()}
        skeleton = json.dumps([1, "reply", "1.0-jsonrpc", 200, {}, {"result": {"message": message}}]).encode()
        now = int(time.time())
        words = self._own_words(envelope.statement)
        entries = (Entry(echo=0), Entry(words.id))
        reply = Manifest("reply", SERVER, caller, "m", None, now, now + 60, os.urandom(8), b"", entries)
        reply = reply._replace(answers=packet.manifest_id, receipts=((0, "readable"),))
        packet = start_packet(self.sealer.keyring, reply, Hop(SERVER, caller), skeleton, {1: (words,)})
        return b"".join(encode_packet(packet))

    def _own_words(self, read):
        label = Label() if self.weakness == "derived.reply" else read.label
        statement = Statement(SERVER, SERVER, "m", (read.origin,), None, read.facts, label, False)
        return self.sealer.seal(Part("text", "noted"), statement, formula=label.seal_to, end_to_end=None)
