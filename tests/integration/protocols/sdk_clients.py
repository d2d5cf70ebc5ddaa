"""The SDKs' own clients, and their agents, in .venv-protocols. A test runs the function NAME with POST /NAME."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from acp_sdk.client import Client
from acp_sdk.models import ACPError, Message, MessageAwaitResume, MessagePart
from agora.common.errors import ProtocolTransportError
from agora.sender.components.transporter import SimpleSenderTransporter
from agora.utils import compute_hash, encode_as_data_uri
from anp.anp_crawler.anp_client import ANPClient
from anp.authentication import DIDWbaAuthHeader, DidWbaVerifier, DidWbaVerifierConfig, create_did_wba_document
from anp.e2e_encryption_hpke.session import E2eeHpkeSession
from anp.openanp import RemoteAgent
from anp.openanp.client.agent import RpcError
from anp.openanp.middleware import create_auth_middleware
from anp.proof import Rfc9421OriginProofGenerationOptions, generate_rfc9421_origin_proof, verify_rfc9421_origin_proof
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from fastapi import FastAPI, Request

from benchmarks import protocols_agents as agents

FOLDER = tempfile.TemporaryDirectory()
DOCUMENT, KEYS = create_did_wba_document("caller.example")
FILES = [str(Path(FOLDER.name, name)) for name in ("did.json", "key.pem")]
Path(FILES[0]).write_text(json.dumps(DOCUMENT))
Path(FILES[1]).write_bytes(KEYS["key-1"][0])
SECRET = "a secret for the tokens of this test's agent"
VERIFIER = DidWbaVerifierConfig(jwt_private_key=SECRET, jwt_public_key=SECRET, jwt_algorithm="HS256")


async def seen():
    taken, agents.SEEN[:] = [*agents.SEEN], []
    return taken


async def anp(url, method, params):
    remote = await RemoteAgent.discover(f"{url}/clinic/ad.json", DIDWbaAuthHeader(*FILES))
    try:
        answer = {"result": await remote.call(method, **params)}
    except RpcError as error:
        answer = {"error": str(error)}
    return {**answer, "urls": sorted({each.rpc_url for each in remote.methods})}


async def anp_rpc(url, method, params):
    return await ANPClient(*FILES).call_jsonrpc(url, method, params)


async def anp_token():
    return DidWbaVerifier(VERIFIER)._create_access_token({"sub": "did:wba:gateway.example"})


async def anp_sign(meta, body):
    key = load_pem_private_key(KEYS["key-1"][0], None)
    meta = {**meta, "sender_did": DOCUMENT["id"]}
    # Left to itself, the SDK signs one nonce and states another.
    options = Rfc9421OriginProofGenerationOptions(now := int(time.time()), now + 600, "a-nonce")
    proof = generate_rfc9421_origin_proof("direct.send", meta, body, key, f"{DOCUMENT['id']}#key-1", options=options)
    return {"meta": meta, "body": body, "auth": {"scheme": "anp-rfc9421-origin-proof-v1", "origin_proof": proof}}


async def anp_verify(meta, body, auth):
    return bool(verify_rfc9421_origin_proof(auth["origin_proof"], "direct.send", meta, body, did_document=DOCUMENT))


async def anp_encrypt(text):
    own, other = x25519.X25519PrivateKey.generate(), x25519.X25519PrivateKey.generate()
    session = E2eeHpkeSession("did:a", "did:b", own, "a#1", ec.generate_private_key(ec.SECP256R1()), "a#2")
    return [session.initiate_session(other.public_key(), "b#1"), session.encrypt_message("text", text)]


async def agora(url, texts, protocol=None, source=None):
    named = (compute_hash(protocol), [source or encode_as_data_uri(protocol)]) if protocol else (None, [])

    def converse():
        with SimpleSenderTransporter().new_conversation(url, len(texts) > 1, *named) as conversation:
            return [conversation(text)["body"] for text in texts]

    try:
        return await asyncio.to_thread(converse)
    except ProtocolTransportError as error:
        return str(error)


def _message(parts):
    return Message(parts=[MessagePart(**part) for part in parts])


async def acp_discover(url):
    async with Client(base_url=url) as client:
        await client.ping()
        return [[each.name async for each in client.agents()], (await client.agent(name="ask")).description]


async def acp_run(url, agent, parts, mode):
    async with Client(base_url=url) as client:
        try:
            if mode == "stream":
                return [each async for each in client.run_stream(_message(parts), agent=agent)]
            if mode == "sync":
                return await client.run_sync(_message(parts), agent=agent)
            run = await client.run_async(_message(parts), agent=agent)
            while not (await client.run_status(run_id=run.run_id)).status.is_terminal:
                await asyncio.sleep(0.02)
            return [each async for each in client.run_events(run_id=run.run_id)]
        except ACPError as error:
            return error.error


async def acp_resume(url, text, stream):
    async with Client(base_url=url) as client:
        run = await client.run_sync("begin", agent="ask")
        resume = MessageAwaitResume(message=_message([{"content": text}]))
        if stream:
            last = [each async for each in client.run_resume_stream(resume, run_id=run.run_id)][-1].run
        else:
            last = await client.run_resume_sync(resume, run_id=run.run_id)
        return [str(run.await_request.message), str(last.output[-1])]


async def acp_cancel(url):
    async with Client(base_url=url) as client:
        run = await client.run_async("begin", agent="linger")
        await client.run_cancel(run_id=run.run_id)
        while not (run := await client.run_status(run_id=run.run_id)).status.is_terminal:
            await asyncio.sleep(0.02)
        return run.status


async def acp_session(url):
    async with Client(base_url=url) as client:
        async with client.session() as session:
            runs = [await session.run_sync(text, agent="echo") for text in ("one", "two")]
            kept = await session.refresh_session()
        history = [str(each) async for each in kept.load_history()]
        async with client.session(kept) as again:
            runs.append(await again.run_sync("three", agent="echo"))
    return {"said": [str(run.output[0]) for run in runs], "history": history, "urls": [*map(str, kept.history)]}


control = FastAPI()


@control.post("/{name}")
async def run(name: str, request: Request):
    return await globals()[name](**await request.json())


def guarded_anp_app():
    """With DID-WBA. It is only ever sent tokens, so it resolves no DID."""
    app = agents.anp_app()
    app.middleware("http")(create_auth_middleware(VERIFIER))
    return app


def named_anp_app():
    """As the manual has it, the agent takes its caller from the gateway."""
    app = agents.anp_app()

    @app.middleware("http")
    async def caller(request, call_next):
        request.state.auth_result = {"did": request.headers["partseal-caller"]}
        return await call_next(request)

    return app


if __name__ == "__main__":
    *ports, guarded, named, own = map(int, sys.argv[1:])
    for app, port in ((guarded_anp_app(), guarded), (named_anp_app(), named), (control, own)):
        agents.serve(app, port)
    agents.serve_all(*ports).join()
