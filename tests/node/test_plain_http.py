"""The client for plain HTTP, against h11 and against servers that frame their answers badly."""

import asyncio
import random
from contextlib import asynccontextmanager

import h11
import pytest
from yarl import URL

from partseal.model.errors import BadUpstream
from partseal.node.exchange import Unreachable
from partseal.node.plain_http import Pool

OK = b"HTTP/1.1 200 OK\r\n"
FINE = OK + b"content-length: 4\r\n\r\nfine"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"


@asynccontextmanager
async def serving(handle, keep_alive=60):
    """Yield a pool, the server's address, and the connections that it has taken."""
    taken = []

    async def connected(reader, writer):
        taken.append(asyncio.current_task())
        try:
            await handle(reader, writer)
        except (ConnectionError, asyncio.IncompleteReadError):
            pass
        finally:
            writer.close()

    pool, server = Pool(60, keep_alive), await asyncio.start_server(connected, "127.0.0.1", 0)
    try:
        yield pool, URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"), taken
    finally:
        pool.close()
        server.close()
        for each in taken:
            each.cancel()
        await asyncio.gather(*taken, return_exceptions=True)


def saying(first, *, then_closes=False):
    """A server that answers the first request of all with these bytes, and the others properly."""
    answers = [first]

    async def handle(reader, writer):
        while await reader.readuntil(b"\r\n\r\n"):
            writer.write(answer := answers.pop() if answers else FINE)
            await writer.drain()
            if then_closes and answer is first:
                return

    return handle


async def fetch(pool, url, method="GET", headers=None, body=b""):
    answer = await pool.send(method, url, headers or {}, body)
    try:
        chunks = []
        while chunk := await answer.read():
            chunks.append(chunk)
        return answer.status, answer.headers, b"".join(chunks)
    finally:
        answer.close()


async def test_h11_reads_random_requests_as_they_were_meant_and_its_answers_come_back_whole():
    chance, seen, answers = random.Random(22), [], []

    async def handle(reader, writer):
        peer = h11.Connection(h11.SERVER)
        while True:
            events = []
            while not isinstance(event := peer.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
                peer.receive_data(await reader.read(65536)) if event is h11.NEED_DATA else events.append(event)
            if isinstance(event, h11.ConnectionClosed):
                return
            seen.append((events[0], b"".join(each.data for each in events[1:])))
            status, headers, body = answers[-1]
            out = peer.send(h11.InformationalResponse(status_code=103, headers=[("link", "x")])) * chance.randrange(2)
            out += peer.send(h11.Response(status_code=status, headers=headers))
            for start in range(0, len(body), step := chance.choice([700, 100_000])):
                out += peer.send(h11.Data(data=body[start : start + step]))
            out += peer.send(h11.EndOfMessage())
            while out:
                writer.write(out[: (cut := chance.choice([1, 7, 300, 200_000]))])
                out = out[cut:]
                await asyncio.sleep(0)
            peer.start_next_cycle()

    def text():
        return "".join(chance.choices("abcXYZ019 ,;:=\"'\t/", k=chance.randrange(40))).strip()

    def content():
        return chance.choice([b"", FINE, b"0\r\n\r\n", chance.randbytes(chance.choice([1, 900, 20_000, 300_000]))])

    async with serving(handle) as (pool, url, taken):
        for _ in range(120):
            method, body = chance.choice(["GET", "POST", "PUT", "DELETE"]), content()
            target = f"/{chance.randrange(99)}/a%20b?x={chance.randrange(99)}"
            headers = {f"x-{number}": text() for number in range(chance.randrange(5))}
            lies = chance.choice([{}, {"content-length": "3"}, {"transfer-encoding": "chunked"}])
            status, back, said = chance.choice([200, 404, 500]), content(), text()
            length = [("content-length", str(len(back)))] * chance.randrange(2)
            answers.append((status, [("X-Said", said), *length], back))

            got = await fetch(pool, URL(f"{url}{target}", encoded=True), method, headers | lies, body)

            assert (got[0], got[1]["x-said"], got[2]) == (status, said, back) and "link" not in got[1]
            request, received = seen[-1]
            assert (request.method.decode(), request.target.decode(), received) == (method, target, body)
            read = {name.decode(): value.decode() for name, value in request.headers}
            assert read.items() >= {**headers, "host": f"127.0.0.1:{url.port}"}.items()
        assert len(seen) == 120 and len(taken) == 1


BADLY_FRAMED = {
    "two lengths": OK + b"content-length: 4\r\ncontent-length: 2\r\n\r\nfine",
    "a length and chunks": OK + b"content-length: 4\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
    "a signed length": OK + b"content-length: +4\r\n\r\nfine",
    "another coding": OK + b"transfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    "a bare line feed": b"HTTP/1.1 200 OK\ncontent-length: 4\n\nfine",
    "a space before the colon": OK + b"content-length : 4\r\n\r\nfine",
    "a bad chunk": CHUNKED + b"2\r\nfine\r\n0\r\n\r\n",
    "an upgrade": b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
    "endless headers": OK + b"x: " + b"y" * 1_000_000,
    "endless trailers": CHUNKED + b"0\r\nx: " + b"y" * 1_000_000,
    "endless hints": b"HTTP/1.1 103 Hints\r\n\r\n" * 50_000,
    "not HTTP": b"SSH-2.0\r\n",
}


@pytest.mark.parametrize("fault", BADLY_FRAMED)
async def test_an_answer_that_is_badly_framed_fails_its_call_and_no_other(fault):
    async with serving(saying(BADLY_FRAMED[fault])) as (pool, url, taken):
        with pytest.raises(BadUpstream) as failure:
            await fetch(pool, url)
        assert failure.value.rule == "upstream.failed"
        assert ((await fetch(pool, url))[2], len(taken)) == (b"fine", 2)


@pytest.mark.parametrize("cut", [b"", OK, FINE[:-1], CHUNKED + b"4\r\nfine\r\n"])
async def test_an_answer_that_is_cut_off_is_not_taken_for_a_whole_one(cut):
    async with serving(saying(cut, then_closes=True)) as (pool, url, _):
        with pytest.raises(BadUpstream, match="broke"):
            await fetch(pool, url)


async def test_an_answer_without_a_length_ends_with_its_connection():
    async with serving(saying(b"HTTP/1.0 200 OK\r\n\r\nall of it", then_closes=True)) as (pool, url, _):
        assert (await fetch(pool, url))[2] == b"all of it"


@pytest.mark.parametrize("more", [OK + b"content-length: 5\r\n\r\nstale", b"H", b"junk"])
async def test_what_follows_an_answer_never_reaches_the_next_call(more):
    async with serving(saying(FINE + more)) as (pool, url, taken):
        assert [(await fetch(pool, url))[2] for _ in range(2)] == [b"fine", b"fine"] and len(taken) == 2


async def test_bytes_that_come_between_two_calls_close_the_connection():
    answered = asyncio.Event()

    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(FINE)
        await answered.wait()
        writer.write(FINE)
        await reader.read()

    async with serving(handle) as (pool, url, taken):
        await fetch(pool, url)
        answered.set()
        assert await asyncio.wait_for(taken[0], 30) is None


async def test_an_answer_that_was_left_half_read_takes_its_connection_with_it():
    async with serving(saying(FINE[:-2])) as (pool, url, taken):
        (await pool.send("GET", url, {}, b"")).close()
        assert ((await fetch(pool, url))[2], len(taken)) == (b"fine", 2)


async def test_a_connection_is_not_used_again_after_an_answer_to_half_a_request():
    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(FINE)
        await asyncio.Event().wait()

    async with serving(handle) as (pool, url, taken), asyncio.timeout(30):
        await fetch(pool, url, "POST", body=bytes(32 << 20))
        assert ((await fetch(pool, url))[2], len(taken)) == (b"fine", 2)


async def test_the_answer_to_head_has_no_body_whatever_length_it_states():
    async with serving(saying(FINE[:-4])) as (pool, url, _):
        assert [(await fetch(pool, url, method))[2] for method in ("HEAD", "GET")] == [b"", b"fine"]


async def test_a_slow_reader_slows_the_sender():
    size = 32 << 20
    async with serving(saying(OK + b"content-length: %d\r\n\r\n" % size + bytes(size))) as (pool, url, _):
        answer, sizes = await pool.send("GET", url, {}, b""), []
        await asyncio.sleep(0.2)
        while chunk := await answer.read():
            sizes.append(len(chunk))
        assert sum(sizes) == size and max(sizes) < 1 << 20


async def test_an_idle_connection_is_closed_in_time():
    async with serving(saying(FINE), keep_alive=0.01) as (pool, url, taken):
        await fetch(pool, url)
        assert await asyncio.wait_for(taken[0], 30) is None


@pytest.mark.parametrize("header", [{"x": "a\r\nx-admin: 1"}, {"x": "a\nb"}, {"x": "a\0"}, {"x y": "a"}, {"": "a"}])
async def test_a_header_that_would_end_its_line_is_never_sent(header):
    async with serving(saying(FINE)) as (pool, url, taken):
        with pytest.raises(Unreachable, match="cannot carry"):
            await fetch(pool, url, headers=header)
        assert not taken


async def test_a_server_that_takes_no_connection_is_unreachable():
    async with serving(saying(FINE)) as (pool, url, _):
        pass
    with pytest.raises(Unreachable):
        await fetch(pool, url)
