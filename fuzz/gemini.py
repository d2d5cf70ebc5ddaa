"""The `gemini` dialect. An input is a JSON body, and a list stands for a stream's events."""

import json

from fuzz import trees
from fuzz.prompts import check_body
from partseal.protocols.gemini.codec import Codec
from partseal.protocols.messages import Limits
from tests.support.prompts import GEMINI_PARTS, SECRET

_NAMES = """text parts content contents inline_data inlineData fileData fileUri functionCall functionResponse thought
thoughtSignature system_instruction cachedContent tools fileSearch labels logprobsResult index"""
WORDS = [word.encode() for word in _NAMES.split()]
_CODEC = Codec(Limits(body=1 << 20))
_TARGETS = [f"/v1/models/m:{verb}" for verb in ("generateContent", "countTokens", "batchEmbedContents")]


def seeds():
    settings = {
        "tools": [{"fileSearch": {"fileSearchStoreNames": ["s"]}}],
        "generationConfig": {"stopSequences": ["a"]},
    }
    for part in GEMINI_PARTS:
        content = {"role": "user", "parts": [part]}
        response = {"candidates": [{"content": content, "logprobsResult": {"token": SECRET}}], "usageMetadata": {}}
        for body in (settings | {"contents": [content]}, {"requests": [{"content": content}]}, [response, response]):
            yield json.dumps(body).encode()


def check(data):
    for target in (*_TARGETS, "/v1/cachedContents"):
        check_body(_CODEC, target, data)


def change(data, chance):
    return trees.changed_json(data, chance, WORDS)
