"""State in Valkey, which all the replicas of a node share. Each batch is one script, so it runs whole and alone."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import valkey.asyncio
from valkey.exceptions import AuthenticationError, ResponseError, ValkeyError

from partseal.model.errors import InputError
from partseal.state.backend import TIMEOUT, VERSION, Status, Step, unavailable

# Every key starts with KEYS[1], and so has its hash tag. Times come from the server: replicas' clocks differ.
# The first line makes a server that is out of memory refuse the whole script, not its second half.
_SCRIPT = """#!lua
local node, clock = KEYS[1], redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local function whole(number) return string.format('%.0f', number) end
local function milliseconds(micro) return math.max(1, math.ceil(micro / 1000)) end

if redis.call('HSETNX', node, 'generation', whole(now)) == 1 then redis.call('HSET', node, 'version', ARGV[1]) end
if redis.call('HGET', node, 'version') ~= ARGV[1] then return redis.error_reply('VERSION unknown') end

local results = {}
for at = 2, #ARGV, 4 do
    local verb, key, value, life = ARGV[at], ARGV[at + 1], ARGV[at + 2], tonumber(ARGV[at + 3])
    local claim, list, result = node .. ':claim:' .. key, node .. ':list:' .. key, 0
    if verb == '1' then
        if redis.call('SET', claim, '', 'NX', 'PX', whole(milliseconds(life))) then result = 1 end
    elseif verb == '2' then
        redis.call('RPUSH', list, value)
        if redis.call('PTTL', list) < milliseconds(life) then redis.call('PEXPIRE', list, whole(milliseconds(life))) end
    elseif verb == '3' then
        result = redis.call('LRANGE', list, 0, -1)
    elseif verb == '4' then
        redis.call('DEL', claim, list)
    elseif verb == '5' then
        local allowance = node .. ':allowance:' .. key
        local full = math.max(tonumber(redis.call('GET', allowance) or 0), now) + value
        if full <= now + life then
            redis.call('SET', allowance, whole(full), 'PX', whole(milliseconds(full - now)))
            result = 1
        end
    elseif verb == '6' then
        redis.call('HSET', node, 'lost-at', value)
    else
        if redis.call('EXISTS', list) == 0 then redis.call('RPUSH', list, value) end
        if redis.call('LINDEX', list, 0) == value then redis.call('PEXPIRE', list, whole(milliseconds(life))) end
    end
    results[#results + 1] = result
end
return {redis.call('HINCRBY', node, 'batches', 1), redis.call('HMGET', node, 'generation', 'lost-at'), results}
"""


class Valkey:
    def __init__(self, url: str, node: str) -> None:
        try:
            parts = urlsplit(url)
            if (
                parts.scheme not in ("valkey", "valkeys")
                or not parts.hostname
                or not re.fullmatch(r"/?\d*", parts.path)
            ):
                raise ValueError
            self.place = f"{parts.scheme}://{parts.hostname}:{parts.port or 6379}/{parts.path.strip('/') or 0}"
            tls = {"ssl_check_hostname": True} if parts.scheme == "valkeys" else {}
            # No retries: a batch whose answer was lost may have run, and its claims would then look like replays.
            self._client = valkey.asyncio.from_url(url, **tls)  # type: ignore[no-untyped-call]
            self._client.connection_pool.make_connection()  # finds unknown options, and connects to nothing
        except (ValueError, TypeError, ValkeyError):
            raise InputError("state: expected valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB], or valkeys://") from None
        self._node = f"partseal:{{{node}}}"
        self._script = self._client.register_script(_SCRIPT)

    async def open(self) -> None:
        try:
            async with asyncio.timeout(TIMEOUT):
                version = await self._client.hget(self._node, "version")
                memory = await self._client.info("memory")
        except AuthenticationError:
            raise InputError(f"{self.place}: the server did not accept the user and password") from None
        except ResponseError as error:
            raise InputError(f"{self.place}: the server refused: {error}") from None
        except (ValkeyError, OSError):
            return  # calls get 503 until it is up
        if version not in (None, b"%d" % VERSION):
            raise InputError(f"{self.place}: this node's state is not of version {VERSION}; it needs a newer partseal")
        if memory.get("maxmemory") and memory.get("maxmemory_policy") != "noeviction":
            raise InputError(f"{self.place}: the server may evict replay records; set maxmemory-policy to noeviction")

    async def run(self, steps: Sequence[Step]) -> tuple[Status, list[Any]]:
        words: list[Any] = [VERSION]
        for verb, key, value, life in steps:
            words += (int(verb), key, value, life)
        try:
            async with asyncio.timeout(TIMEOUT):
                batches, (generation, lost_at), results = await self._script([self._node], words)
        except (ValkeyError, OSError) as error:
            raise unavailable(f"failed ({type(error).__name__})") from None
        return Status(int(generation), batches, None if lost_at is None else int(lost_at)), results

    async def close(self) -> None:
        await self._client.aclose()
