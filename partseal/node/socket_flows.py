"""The frames that go one way on a socket: each passes the stages, unless it only continues a run that has."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass

from partseal.core.continuing import MAX_CHUNK, MAX_CONTINUED, PlainContinuation, continuation_of
from partseal.core.deciding import Destination
from partseal.core.derivation import Derivation, onward_of
from partseal.core.echoes import History
from partseal.core.labeller import Labeller
from partseal.core.message import Message
from partseal.core.pseudonyms import Restoring
from partseal.core.recording import Ledger
from partseal.core.stages import Cleared, Labelled
from partseal.core.standing import already_sent
from partseal.node import driver, metrics
from partseal.node.bodies import weight_of
from partseal.node.call import Call
from partseal.node.exchange import LARGE, heavy
from partseal.node.memory import Holding
from partseal.node.outbound import ServiceBinding
from partseal.node.pseudonyms import table_of
from partseal.node.requests import Request
from partseal.node.socket_contexts import SocketContexts
from partseal.node.watch import Watch
from partseal.protocols.faults import Fault
from partseal.protocols.sockets import CUT_OFF, Closing, Frame, Media, Session, closing_with, order_of, read_reason

HOLD = 0.25  # seconds for which a frame waits for the next, if it ends in what could become a match

_CONFIRM_EVERY = 0.25  # seconds between two checks that the log still holds a run's entry
_MAX_PICTURES = 64  # that wait for inspection
_NO_HISTORY = History()


class Gone(Exception):
    """The recipient has left. The flow that reads from it finds out how."""


@dataclass(slots=True)
class Relay:
    """What all the flows of one socket share."""

    session: Session
    request: Request
    binding: ServiceBinding
    contexts: SocketContexts
    passes_on: bool = False  # the service has been given a tool that reaches third parties, and keeps it


class Flow:
    """Reads one side. Pictures are inspected beside the other frames, which need not wait for them."""

    def __init__(
        self, call: Call, relay: Relay, send: Callable[[Frame], Awaitable[None]], on_end: Callable[[], object]
    ) -> None:
        self.call, self.watch = call, Watch(call, on_end)
        self._relay, self._to_service = relay, call.leg.direction == "request"
        self._side = relay.session.caller if self._to_service else relay.session.service
        self._main, self._pictures = (_Lane(each, relay, send, self.watch) for each in (call, beside(call)))
        self._waiting: asyncio.Queue[Message] = asyncio.Queue(_MAX_PICTURES)
        self._waiting_bytes = 0

    async def run(self, receive: Callable[[], Awaitable[Frame | Closing]]) -> Closing:
        """Pass frames on until the sender closes, and return the closing that may go on. Each waits for its reader."""
        main, loop = self._main, asyncio.get_running_loop()
        due: float | None = None
        while True:
            try:
                if due is None:
                    frame = await receive()
                else:
                    async with asyncio.timeout_at(due):
                        frame = await receive()
            except TimeoutError:
                # The sender may be waiting for an answer to the very frame that is held.
                await main.hurry()
                due = None
                continue
            if isinstance(frame, Closing):
                return await self._close(frame)
            media = self._side.media(frame) if len(frame.data) <= MAX_CHUNK else None
            if media is not None and await main.continues(media):
                continue
            has_text = await self._judge(frame, media)
            if not main.labeller.holds_back:
                due = None
            elif due is None or has_text:
                due = loop.time() + HOLD
            elif loop.time() > due:
                await main.hurry()
                due = None

    async def inspect_pictures(self) -> None:
        """Run this beside `run`. It ends only with an error."""
        lane = self._pictures
        while True:
            message = await self._waiting.get()
            try:
                await lane.judge(message)
                await lane.hurry()
            except BaseException:
                self.call.judged = lane.call.judged
                raise
            self._waiting_bytes -= message.size
            del message
            self._waiting.task_done()

    def close(self) -> None:
        self.watch.close()
        for lane in (self._main, self._pictures):
            lane.close()

    async def _judge(self, frame: Frame, media: Media | None) -> bool:
        """Say whether the frame had text, which may be more of a match that is held back."""
        call, size = self.call, len(frame.data)
        weight = await heavy(size, weight_of, frame.data, call.node.limits)
        call.holding.check(weight)
        await call.holding.resize(weight)
        try:
            message = await heavy(size, self._side.read, frame)
        except Fault as fault:
            raise fault.of_caller() if self._to_service else fault.of_agent() from None
        if message is not None and order_of(message) == "picture":
            await self._main.hurry()
            if self._waiting_bytes > call.node.config.limits.max_frame:
                await self._waiting.join()
            self._waiting_bytes += size
            await self._waiting.put(message)
        elif message is not None:
            if order_of(message) == "ordered":
                await self._waiting.join()
            await self._main.judge(message, media)
        call.holding.shrink()
        return message is not None and any(each.part.kind == "text" for each in message.items)

    async def _close(self, closing: Closing) -> Closing:
        if closing.code == CUT_OFF:
            return closing  # What is held back may be the start of a match whose end was lost.
        reasons: list[Frame] = []

        async def keep(frame: Frame) -> None:
            reasons.append(frame)

        await self._waiting.join()
        await self._main.judge(None)
        if closing.reason:
            tool = None if self._to_service else self._relay.session.opening.tool
            called = self._relay.session.opening if self._to_service else Message(None)
            reason = read_reason(closing, self.call.node.limits, tool)
            self._main.send = keep
            await self._main.judge(reason._replace(tool=called.tool, arguments=called.arguments))
        return closing_with(closing.code, reasons[0].data.decode() if reasons else "")


class _Lane:
    """Frames that keep their order."""

    def __init__(self, call: Call, relay: Relay, send: Callable[[Frame], Awaitable[None]], watch: Watch) -> None:
        self.call, self.send, self._relay, self._watch = call, send, relay, watch
        self._to_service = call.leg.direction == "request"
        self.labeller = Labeller(streaming=True, releases=not self._to_service or bool(relay.session.opening.tool))
        self._ledger, self._derivation = Ledger(), Derivation()
        self._changes, self._engine = -1, call.engine
        self._continued: dict[Hashable, PlainContinuation] = {}
        callers = relay.request.table
        self._table = callers if self._to_service else table_of(call, like=callers)
        self._restoring = Restoring(callers.pseudonyms) if callers and not self._to_service else None

    async def continues(self, media: Media) -> bool:
        """Send the frame on if its run's decision covers it."""
        call, node, contexts = self.call, self.call.node, self._relay.contexts
        if (run := self._continued.get(media.key)) is None:
            return False
        if not 0 <= (now := time.time()) - call.snapshot.now < _CONFIRM_EVERY:
            call.renew()
            await node.audit.confirm()
        if not contexts.is_current():
            await contexts.refresh()
        snapshot, is_newest = call.snapshot, node.policy.engine is call.engine and node.sealer is call.checked
        if not is_newest or contexts.changes != self._changes or now >= call.expires:
            return False
        if media.ids and not run.passes_ids(snapshot, media.ids):
            return False
        if (cleared := run.clear(snapshot, call.leg, self._derivation, _NO_HISTORY, media.content)) is None:
            return False
        metrics.count_part("readable")
        try:
            await self.send(media.write(cleared.parts[0][0].content))
        except OSError:
            raise Gone from None
        return True

    async def judge(self, message: Message | None, media: Media | None = None) -> None:
        """Take a message through the stages. None ends every run, and sends what they held back."""
        call, relay = self.call, self._relay
        call.renew()
        if call.engine is not self._engine and message is not None:
            # A run searches for what the policy that it began under looks for.
            await self.judge(None)
        if message is not None and self._to_service:
            message = await relay.binding.resolve(call, message)
            relay.contexts.note_statement(message)
        await self._look_again()
        sender = relay.contexts.of_sender(self._to_service)
        if self._table is not None:
            self.labeller.pseudonyms = self._table.pseudonyms
            if sender is not None and call.leg.sender.name == call.node.name:
                await self._table.of_context(sender)
        ready = await driver.label(call, self.labeller, message, _NO_HISTORY, sender, {None: self._derivation})
        if self._table is not None:
            await self._table.save()
        for labelled in ready:
            await self._deliver(labelled, media if labelled.message is message else None)

    async def hurry(self) -> None:
        """Send what waits for a later frame. If that does complete a match, it is redacted or refused."""
        if self.labeller.holds_back:
            call = self.call
            await self._look_again()
            steps = self.labeller.hurry(call.snapshot, call.leg, _NO_HISTORY)
            ready = await driver.run(call, steps, in_thread=call.snapshot.policy.content.is_slow)
            if self._table is not None:
                await self._table.save()
            for labelled in ready:
                await self._deliver(labelled, None)

    def close(self) -> None:
        call = self.call
        call.holding.shrink()
        for entry in (self._ledger.close(), self._restoring and self._restoring.close(call.snapshot, call.leg)):
            if entry:
                call.node.audit.note(entry)

    async def _look_again(self) -> None:
        call, contexts = self.call, self._relay.contexts
        if not contexts.is_current():
            await contexts.refresh()
        call.renew()
        self._watch.check()
        if (contexts.changes, call.engine) != (self._changes, self._engine):
            self._changes, self._engine, self._continued = contexts.changes, call.engine, {}
            self._derivation = contexts.stamp(call, self._to_service)

    async def _deliver(self, labelled: Labelled, media: Media | None) -> None:
        call = self.call
        to = await self._destination(labelled.message) if self._to_service else Destination("plain")
        decided = await driver.decide(call, labelled, to)
        cleared = await driver.release(call, decided, ledger=self._ledger)
        try:
            for frame in await self._write(cleared):
                await self.send(frame)
        except BaseException as error:
            call.note_stopped(cleared)
            if isinstance(error, OSError):
                raise Gone from None
            raise
        if self._to_service and not cleared.continues:
            call.note_delivery(cleared.audit_id, "delivered", 101)
        call.judged = tuple
        self._watch.note(decided)
        if media is not None and [each.part.content for each in labelled.message.items] == [media.content]:
            if len(self._continued) >= MAX_CONTINUED:
                del self._continued[next(iter(self._continued))]
            if run := await driver.run(call, continuation_of(self.labeller, decided, cleared, self._ledger)):
                self._continued[media.key] = run

    async def _destination(self, message: Message) -> Destination:
        call, relay = self.call, self._relay
        onward = onward_of(call.snapshot, call.leg, message._replace(passes_on=message.passes_on or relay.passes_on))
        if (names := tuple(each.name for each in onward)) != call.leg.circumstances.destinations:
            call.leg = call.leg.noting(destinations=names)
        if message.passes_on and not relay.passes_on:
            # The new tool can pass on all that the session holds already.
            relay.passes_on, self._continued = True, {}
            held = already_sent(call.leg, relay.contexts.sent)
            to = Destination("store", withholds=False, onward=onward)
            if (decided := await driver.decide(call, held, to)).denial is not None:
                await driver.release(call, decided)
        return Destination("plain", onward=onward, fetches=True)

    async def _write(self, cleared: Cleared) -> Sequence[Frame]:
        call, relay, message = self.call, self._relay, cleared.message
        if self._restoring is not None and (table := relay.request.table) is not None:
            restoring = self._restoring.restore(call.snapshot, call.leg, cleared)
            cleared = await driver.run(call, restoring, in_thread=message.size >= LARGE)
            await table.save()
        await relay.contexts.take(call, cleared, self._to_service, relay.binding.inherited(message))
        if message.defines:
            await relay.binding.define(call, message.defines, [*relay.contexts.sent], relay.request.tasks)
        return await heavy(message.size, relay.session.write, cleared, to_service=self._to_service)


def beside(call: Call) -> Call:
    """Return a call of its own for frames that are judged at the same time as this one's."""
    other = copy(call)
    other.holds_stream, other.holding = False, Holding(call.node.memory)
    other.holding.hand_to(call.holding.owner)
    return other
