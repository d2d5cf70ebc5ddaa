"""State in Valkey, which all the replicas of a node share. Each batch is one script, so it runs whole and alone."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import valkey.asyncio
from valkey.exceptions import AuthenticationError, ReadOnlyError, ResponseError, ValkeyError

from partseal.model.errors import InputError
from partseal.state.backend import SMALL_JUMP, TIMEOUT, VERSION, Status, Step, Verb, unavailable
from partseal.state.clock import steady

# Every key starts with KEYS[1], and so has its hash tag. Times come from the server: replicas' clocks differ.
# The server's settings are checked in every batch, since they can change, and so can the server behind an address.
# The first line makes a server that is out of memory refuse the whole script, not its second half.
_SCRIPT = """#!lua
local node, clock = KEYS[1], redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local function whole(number) return string.format('%.0f', number) end
local function milliseconds(micro) return math.max(1, math.ceil(micro / 1000)) end

local info = redis.call('INFO', 'server', 'memory', 'stats')
local function fact(name) return info:match('[^\\r]*', select(2, info:find('\\n' .. name .. ':', 1, true)) + 1) end
if fact('maxmemory') ~= '0' and fact('maxmemory_policy') ~= 'noeviction' then return 'evicts' end

redis.call('HSETNX', node, 'version', ARGV[1])
if redis.call('HGET', node, 'version') ~= ARGV[1] then return 'version' end
redis.call('HSETNX', node, 'generation', whole(now))

local server, evicted, batches = unpack(redis.call('HMGET', node, 'server', 'evicted', 'batches'))
batches = tonumber(batches or 0)
if server ~= fact('run_id') then
    -- A restart or fail-over may have lost the last batches. Their numbers are not given out again.
    local resumed = math.max(batches, now)
    redis.call('HSET', node, 'server', fact('run_id'), 'skip-after', whole(batches), 'skip-to', whole(resumed))
    batches = resumed
    redis.call('HSET', node, 'batches', whole(batches))
end
if evicted ~= fact('evicted_keys') then
    if evicted and tonumber(fact('evicted_keys')) > tonumber(evicted) then
        redis.call('HSET', node, 'lost-at', whole(now))
    end
    redis.call('HSET', node, 'evicted', fact('evicted_keys'))
end

local results, changed = {}, false
for at = 2, #ARGV, 5 do
    local verb, key, value, life = ARGV[at], ARGV[at + 1], ARGV[at + 2], tonumber(ARGV[at + 3])
    local claim, list, result = node .. ':claim:' .. key, node .. ':list:' .. key, 0
    local map = node .. ':map:' .. key
    if verb == '1' then
        if redis.call('SET', claim, '', 'NX', 'PX', whole(milliseconds(life))) then result = 1 end
    elseif verb == '2' then
        redis.call('RPUSH', list, value)
        if redis.call('PTTL', list) < milliseconds(life) then redis.call('PEXPIRE', list, whole(milliseconds(life))) end
    elseif verb == '3' then
        result = redis.call('LRANGE', list, value, -1)
    elseif verb == '4' then
        redis.call('DEL', claim, list, map)
    elseif verb == '5' then
        local allowance = node .. ':allowance:' .. key
        local full = tonumber(redis.call('GET', allowance) or 0)
        -- One that is over a minute beyond its period was spent while the clock was ahead.
        if full < now or full > now + life + 60000000 then full = now end
        full = full + value
        if full <= now + life then
            redis.call('SET', allowance, whole(full), 'PX', whole(milliseconds(full - now)))
            result = 1
        end
    elseif verb == '6' then
        redis.call('HSET', node, 'lost-at', value, 'skip-to', 0)
    elseif verb == '7' then
        if redis.call('EXISTS', list) == 0 then redis.call('RPUSH', list, value) end
        if redis.call('LINDEX', list, 0) == value then redis.call('PEXPIRE', list, whole(milliseconds(life))) end
    elseif verb == '8' then
        result = redis.call('HGETALL', map)
    else
        local field = ARGV[at + 4]
        if value == '' then redis.call('HDEL', map, field) else redis.call('HSET', map, field, value:sub(2)) end
        if redis.call('PTTL', map) < milliseconds(life) then redis.call('PEXPIRE', map, whole(milliseconds(life))) end
    end
    results[#results + 1] = result
    changed = changed or not (verb == '3' or verb == '5' or verb == '8' or verb == '10' or verb == '1' and result == 0)
end
local latest = changed and redis.call('HINCRBY', node, 'batches', 1) or batches
return {batches, latest, redis.call('HMGET', node, 'generation', 'lost-at', 'skip-after', 'skip-to'), results, now}
"""
_UNUSABLE = {
    b"evicts": "may evict replay records; set maxmemory-policy to noeviction",
    b"version": f"has this node's state in a version other than {VERSION}; it needs a newer partseal",
}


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
        self._server_ahead: int | None = None  # of the steady clock here
        self._script = self._client.register_script(_SCRIPT)

    async def open(self) -> None:
        try:
            async with asyncio.timeout(TIMEOUT):
                await self._client.info("memory")  # a user who may not do this could never run the script
                # A server that is full or read-only may recover, so that does not stop the start.
                with suppress(ResponseError):
                    if isinstance(answer := await self._call([VERSION]), bytes):
                        raise InputError(f"{self.place}: the server {_UNUSABLE[answer]}")
        except AuthenticationError:
            raise InputError(f"{self.place}: the server did not accept the user and password") from None
        except ResponseError as error:
            raise InputError(f"{self.place}: the server refused: {error}") from None
        except (ValkeyError, OSError):
            return  # calls get 503 until it is up

    async def run(self, steps: Sequence[Step]) -> tuple[Status, list[Any]]:
        words: list[Any] = [VERSION]
        for verb, key, value, life in steps:
            if verb in (Verb.CHANGE, Verb.CHANGE_UNSYNCED):
                # The first byte tells an empty value from a removal.
                words += (int(verb), key, b"" if value[1] is None else b"=" + value[1], life, value[0])
            else:
                words += (int(verb), key, value, life, b"")
        try:
            async with asyncio.timeout(TIMEOUT):
                try:
                    answer = await self._call(words)
                except ReadOnlyError:
                    # The primary has become a replica, and ran nothing. A new connection may reach its successor.
                    answer = await self._call(words)
        except (ValkeyError, OSError) as error:
            raise unavailable(f"failed ({type(error).__name__})") from None
        if isinstance(answer, bytes):
            raise unavailable(_UNUSABLE[answer])
        previous, latest, (generation, lost_at, skip_after, skip_to), results, server_time = answer
        before, self._server_ahead = self._server_ahead, server_time - steady()
        jumped = before is not None and self._server_ahead - before > SMALL_JUMP * 1_000_000
        for index, step in enumerate(steps):
            if step[0] is Verb.FIELDS:
                results[index] = dict(zip(results[index][::2], results[index][1::2], strict=True))
        skipped = range(int(skip_after) + 1, int(skip_to))
        return Status(int(generation), lost_at and int(lost_at), previous, latest, skipped, jumped), results

    def peek(self, keys: Sequence[bytes]) -> None:
        return None

    def version(self) -> None:
        return None

    async def _call(self, words: list[Any]) -> Any:
        try:
            return await self._script([self._node], words)
        except ResponseError:
            # The client would keep this connection, though the address may name another server by now.
            await self._client.connection_pool.disconnect()
            raise

    async def close(self) -> None:
        await self._client.aclose()
