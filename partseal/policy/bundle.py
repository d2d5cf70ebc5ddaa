"""The policy that a running node uses: a file or a signed bundle, replaced whole and only by a good one.

A bundle is refused if it is broken, unsigned, signed by another key, older than the newest in force, or different under
the same version. Redirects are not followed. A plain file that weakens the policy in force waits to be applied.
"""

from __future__ import annotations

import asyncio
import fcntl
import json
import weakref
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import structlog

from partseal.model.errors import InputError, Unavailable
from partseal.policy.document import MAX_BYTES
from partseal.policy.engine import Engine, Evaluator, start_engine
from partseal.policy.in_force import POLICY, InForce, PolicyFiles, write_json
from partseal.policy.language import Policy, parse_policy
from partseal.policy.lookalikes import lookalikes
from partseal.policy.signed_bundle import MAX_BUNDLE, Bundle, is_bundle, read_bundle, read_key
from partseal.policy.source import read_bytes

if TYPE_CHECKING:
    from aiohttp import ClientSession
    from yarl import URL

FETCH_TIMEOUT = 5.0


class LivePolicy:
    """`engine` is the last good policy's. A call takes it once and keeps it, so a reload drops no call.

    With a bundle key, only a bundle that it signed is accepted, and never one older than the newest that was in force.
    `state_dir` carries that over a restart. It and `home` do the same for the version of a plain file that is in force.
    """

    engine: Engine

    def __init__(
        self,
        location: str,
        bundle_key: Path | None,
        opa_url: str | None,
        state_dir: Path | None,
        home: Path | None,
        proxy: URL | None,
    ) -> None:
        remote = location.lower().startswith(("http://", "https://"))
        self._origin = _Url(location, proxy) if remote else _File(Path(location))
        self._bundle_key = bundle_key
        self._opa_url = opa_url
        self._highest = _HighestVersion(state_dir)
        self._in_force = None if remote or bundle_key else InForce(Path(location), [*filter(None, (home, state_dir))])
        self._seen: bytes | None = None
        self._beside: dict[Path, bytes | None] = {}  # the other files that the last attempt depended on
        self._reported: str | None = None
        self._retired: list[tuple[weakref.ref[Engine], Evaluator]] = []
        self._refreshing = asyncio.Lock()
        self.version: int | None = None  # the bundle's
        self.waiting: list[str] = []  # what the file weakens, while it is held back

    @classmethod
    async def start(
        cls,
        location: str,
        *,
        bundle_key: Path | None = None,
        opa_url: str | None = None,
        state_dir: Path | None = None,
        home: Path | None = None,
        proxy: URL | None = None,
    ) -> LivePolicy:
        """`location` is a policy file, a bundle file or a bundle's URL. Raise InputError unless it is good."""
        live = cls(str(location), bundle_key, opa_url, state_dir, home, proxy)
        try:
            await live._adopt(await live._origin.read(), None)
        except BaseException:
            await live._origin.close()
            await live._close_retired(every=True)
            raise
        return live

    async def refresh(self) -> bool:
        """Return whether a new policy is in force. Raise InputError, once, for one that cannot be used."""
        async with self._refreshing:
            await self._close_retired(every=False)
            try:
                content = await self._origin.read()
                if content == self._seen and not self._others_changed():
                    self._reported = None
                    return False
                if self._seen is not None:
                    self._reported = None
                return await self._adopt(content, self.engine)
            except (InputError, Unavailable) as error:
                if str(error) == self._reported:
                    return False
                self._reported = str(error)
                raise InputError(str(error)) from None

    async def close(self) -> None:
        await self._origin.close()
        await self._close_retired(every=True)
        await self.engine.close()

    def _others_changed(self) -> bool:
        applied = self._in_force is not None and self._in_force.changed()
        return applied or any(_content(path) != was for path, was in self._beside.items())

    async def _adopt(self, content: bytes, current: Engine | None) -> bool:
        self._seen, self._beside = content, {}
        # A large policy takes seconds to parse, and calls go on meanwhile.
        policy, bundle = await asyncio.to_thread(self._parse, content)
        engine = current
        try:
            if engine is None or engine.policy.digest != policy.digest:
                engine = await start_engine(policy, self._opa_url)
                for each in lookalikes(policy):
                    structlog.get_logger().warning(each.cause, file=each.file, line=each.line)
            if bundle:
                await asyncio.to_thread(self._highest.admit, bundle, self._origin.name, record=True)
                self.version = bundle.version
            self.engine = engine
        except (Unavailable, asyncio.CancelledError):
            self._seen = None  # not the policy's fault, so try again
            raise
        finally:
            unused = current if getattr(self, "engine", None) is engine else engine
            if engine is not current and unused:
                self._retired.append((weakref.ref(unused), unused.evaluator))
        return engine is not current

    def _parse(self, content: bytes) -> tuple[Policy, Bundle | None]:
        origin, bundle = self._origin, None
        if self._bundle_key:
            self._beside[self._bundle_key] = _content(self._bundle_key)
            if not is_bundle(content):
                raise InputError(
                    f"{origin.name}: this is not a signed bundle, and with a bundle key nothing else will do"
                )
            bundle = read_bundle(content, origin.name, read_key(self._bundle_key, private=False))
            self._highest.admit(bundle, origin.name, record=False)
            policy = bundle.policy
        elif isinstance(origin, _Url) or self._in_force is None or is_bundle(content):
            raise InputError(f"{origin.name}: a bundle needs `bundle-key`, the public key that it is signed with")
        else:
            policy = parse_policy(content, origin.name, lambda name: self._read_beside(origin.path.parent / name))
            files = {
                POLICY: content,
                **{name: self._beside[origin.path.parent / name] or b"" for name in policy.team_modules},
            }
            (policy, _), self.waiting = self._in_force.take(PolicyFiles(policy, files))
        policy.digest  # noqa: B018 - compiles it, here and not on the event loop
        return policy, bundle

    def _read_beside(self, path: Path) -> tuple[bytes, Path]:
        self._beside[path] = None
        self._beside[path] = content = read_bytes(path)
        return content, path

    async def _close_retired(self, *, every: bool) -> None:
        for retired in [each for each in self._retired if every or each[0]() is None]:
            self._retired.remove(retired)
            await retired[1].close()


def _content(path: Path) -> bytes | None:
    try:
        return read_bytes(path, MAX_BYTES)
    except InputError:
        return None


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)

    async def read(self) -> bytes:
        # Comparing the bytes takes microseconds, and unlike a time stamp it misses no change.
        return read_bytes(self.path, MAX_BUNDLE)

    async def close(self) -> None:
        pass


class _Url:
    def __init__(self, url: str, proxy: URL | None) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            raise InputError("the policy's URL cannot be read") from None
        # A password or a signed query must not reach a log.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._url = url
        self._proxy = proxy
        self._session: ClientSession | None = None
        self._tag: dict[str, str] = {}
        self._content = b""

    async def read(self) -> bytes:
        import aiohttp

        if self._session is None:
            timeout = aiohttp.ClientTimeout(total=FETCH_TIMEOUT)
            self._session = aiohttp.ClientSession(timeout=timeout, auto_decompress=False)
        try:
            headers = {"Accept-Encoding": "identity", **self._tag}
            async with self._session.get(self._url, headers=headers, allow_redirects=False, proxy=self._proxy) as reply:
                if reply.status == 304 and self._tag:
                    return self._content
                if reply.status != 200:
                    raise InputError(f"{self.name}: the server answered {reply.status}")
                content = bytearray()
                while len(content) <= MAX_BUNDLE and (chunk := await reply.content.readany()):
                    content += chunk
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise InputError(f"{self.name}: the bundle could not be fetched ({type(error).__name__})") from None
        self._tag = {"If-None-Match": reply.headers["ETag"]} if "ETag" in reply.headers else {}
        self._content = bytes(content)
        return self._content

    async def close(self) -> None:
        if self._session:
            await self._session.close()


class _HighestVersion:
    """The newest bundle that was in force. Workers share the file, under a lock."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / "policy-version.json"
        self._version, self._contents = 0, ""

    def admit(self, bundle: Bundle, name: str, *, record: bool) -> None:
        if self._path is None:
            self._compare(bundle, name, record)
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path.with_suffix(".lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                stored = self._read(self._path)
                self._version, self._contents = max(stored, (self._version, self._contents))
                self._compare(bundle, name, record)
                if record and stored[0] != bundle.version:
                    write_json(self._path, {"format": 1, "version": self._version, "contents": self._contents})
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}") from None

    def _compare(self, bundle: Bundle, name: str, record: bool) -> None:
        if bundle.version < self._version:
            raise InputError(f"{name}: version {bundle.version} is older than version {self._version}, already seen")
        if bundle.version == self._version and bundle.contents != self._contents:
            raise InputError(f"{name}: another bundle already had version {bundle.version}; give this a higher one")
        if record:
            self._version, self._contents = bundle.version, bundle.contents

    def _read(self, path: Path) -> tuple[int, str]:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] == 1 and type(stored["version"]) is int and isinstance(stored["contents"], str):
                return stored["version"], stored["contents"]
        except FileNotFoundError:
            return 0, ""
        except (ValueError, KeyError, TypeError):
            pass
        raise InputError(f"{path}: damaged, or from a later release; deleting it lets an older bundle in once")
