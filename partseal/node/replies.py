"""Bring in what an agent answers, as far as its labels."""

import re
import time
from collections import deque
from collections.abc import AsyncGenerator

from partseal.core.asides import check_ids
from partseal.core.derivation import Derivation
from partseal.core.labeller import Labeller
from partseal.core.message import Message
from partseal.core.stages import Labelled
from partseal.model.errors import NotFound
from partseal.node import driver
from partseal.node.answering import Answering
from partseal.node.asking import read_answer
from partseal.node.call import Call
from partseal.node.exchange import Answer, agent_too_slow, heavy
from partseal.node.packets import Arrival
from partseal.node.pseudonyms import table_of
from partseal.node.requests import Request
from partseal.node.shortcuts import EventShortcut
from partseal.node.watch import Watch
from partseal.node.work import Work
from partseal.protocols.events import Event, EventReader
from partseal.protocols.messages import Headers

_HEARTBEAT = 1.0
_SHORT_VALUE = re.compile(r"[\w .,:+-]{1,128}", re.ASCII)


class Replies:
    def __init__(self, call: Call, request: Request, work: Work) -> None:
        self._call, self._request, self._work = call, request, work
        self._asked = request.labelled.message
        self._inherited = request.binding.inherited(self._asked)
        self._ended = False
        self._version: object = None  # the state store's, when a stream's context was last read
        self._derivation: Derivation | None = None  # as of then
        self._table = table_of(call, like=request.table)

    async def whole(self, reached: Answer) -> Arrival:
        call, request, whole = self._call, self._request, None
        try:
            whole = await read_answer(call, reached)
            reply = await heavy(len(whole.body), request.binding.codec.read_reply, self._asked, whole)
            await self._look_again(reply)
            (labelled,) = await self._label(Labeller(homeward=request.packet is None), reply)
        finally:
            self._work.close(broken=whole is None)
        return Arrival(labelled)

    async def stream_headers(self, reached: Answer) -> Headers:
        """Return those of a provider's headers that go back, such as its request id. They are checked as ids are."""
        call, names = self._call, self._request.binding.codec.reply_headers
        return {
            name: value
            for name, value in reached.headers.items()
            if name.startswith(names)
            and _SHORT_VALUE.fullmatch(value)
            and await driver.run(call, check_ids(call.snapshot, [value], ())) is None
        }

    async def events(self, reached: Answer, answering: Answering) -> AsyncGenerator[Arrival | bytes, None]:
        """Yield the agent's events one by one, or the bytes for those that took the shortcut.

        More is read only when the last has been taken.
        """
        call, request, heard = self._call, self._request, time.monotonic()
        labeller = Labeller(streaming=True, whole=self._asked.task is None, homeward=request.packet is None)
        shortcut, is_a2a = EventShortcut(call, request, answering, labeller), request.binding.codec.name == "a2a"
        watch, patience = Watch(call, reached.close), call.node.config.limits.stream_idle_timeout
        try:
            stream = request.binding.codec.read_events(self._asked)
            reader = EventReader(call.node.limits, reached.headers.get("content-encoding"), resumable=stream.resumable)
            if stream.opens_at_once:
                yield Arrival(None)
            while chunk := await watch.wait(reached.read, patience, agent_too_slow):
                await self._look_again_if_changed()
                await request.binding.before_events(call, self._asked, stream)
                batches = deque(stream.batches(reader.feed(chunk)))
                while batches:
                    if shortcut.ways and (ready := await self._continuing(shortcut, batches, watch)):
                        yield ready
                        heard = time.monotonic()
                        if not batches:
                            break
                        watch.check()
                        call.renew()
                    events = batches.popleft()
                    for reply in await heavy(sum(len(event.data) for event in events), stream.feed_all, events):
                        if self._asked.id is not None and request.tasks.has_news(reply.creates):
                            await self._work.refresh(reply)
                        for labelled in await self._label(labeller, reply):
                            watch.check()
                            yield Arrival(labelled)
                            heard = time.monotonic()
                            watch.note((passed := answering.take_passed()).decided)
                            if is_a2a:
                                await shortcut.learn(events[0] if labelled.message is reply else None, passed)
                            watch.check()
                            call.renew()
                if time.monotonic() - heard > _HEARTBEAT:
                    # The agent's keep-alive comments go no further, so this node sends its own.
                    yield Arrival(None)
                    heard = time.monotonic()
            self._ended = True
            reader.close()
            for last in (*stream.end(), None):
                for labelled in await self._label(labeller, last):
                    watch.check()
                    yield Arrival(labelled)
        finally:
            watch.close()
            reached.close()
            self._work.close(broken=not self._ended)

    async def _continuing(self, shortcut: EventShortcut, batches: deque[list[Event]], watch: Watch) -> bytes:
        """Take the events at the front that only continue a run, and return them for the caller in one piece."""
        await watch.confirm_log()
        if self._derivation is None:
            self._derivation = (await self._work.derivations(None, self._inherited))[None]
        ready = []
        while batches and (written := shortcut.take(batches[0][0], self._derivation)) is not None:
            ready.append(written)
            batches.popleft()
        return b"".join(ready)

    async def _look_again(self, reply: Message | None = None) -> None:
        """What has just come may derive from anything that the agent has read until now, at any worker."""
        self._call.renew()
        await self._work.refresh(reply)

    async def _look_again_if_changed(self) -> None:
        version = self._call.node.store.version()
        if version is None or version != self._version or self._derivation is None:
            self._version, self._derivation = version, None
            await self._look_again()
        else:
            self._call.renew()

    async def _label(self, labeller: Labeller, reply: Message | None) -> list[Labelled]:
        call, tasks = self._call, self._request.tasks
        self._derivation = None
        self._ended |= reply is None or reply.final
        reply = reply and await self._own(reply)
        derived = await self._work.derivations(reply, self._inherited)
        table, context = self._table, self._work.context
        if table is not None:
            labeller.pseudonyms = table.pseudonyms
            if context is not None and call.leg.sender.name == call.node.name:
                await table.of_context(context)
        labelled = await driver.label(call, labeller, reply, tasks.history, context, derived)
        if table is not None:
            await table.save()
        return labelled

    async def _own(self, reply: Message) -> Message:
        """Make new tasks the caller's, and keep everybody else's from it."""
        call, request, asked = self._call, self._request, self._asked
        if asked.id is not None and request.tasks.has_news(reply.creates):
            # In this order: the task may be somebody else's, whose context must not take on what this caller sent.
            await request.tasks.save(reply.creates)
            await self._work.answered(reply)
        elif (
            asked.id is None and not reply.listing and any(task not in (None, asked.task) for task, _ in reply.creates)
        ):
            raise NotFound("task.not-found")
        elif reply.creates:
            await self._work.answered(reply)
        if call.leg.task_id is None and reply.creates and not reply.listing:
            call.leg = call.leg._replace(task_id=reply.creates[0][0])
        return await request.binding.take_reply(call, asked, reply, request.tasks)
