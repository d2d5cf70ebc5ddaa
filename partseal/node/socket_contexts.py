"""What the two ends of an open socket have read. A socket outlasts a call, so each frame asks for that again."""

import asyncio

from partseal.audit.encoding import patient_token
from partseal.core.derivation import Derivation
from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.label import Label, Taint
from partseal.node import contexts
from partseal.node.call import Call
from partseal.node.requests import Request, purpose_in
from partseal.node.work import Work, context_life
from partseal.policy.following import claim_of, join


class SocketContexts:
    """`changes` grows whenever frames must be labelled anew. `sent` holds the labels of all that the service has."""

    def __init__(self, call: Call, request: Request, work: Work) -> None:
        self._call, self._work, opening = call, work, request.labelled.message
        self._purpose, self._subject = opening.purpose, opening.subject
        self._own = request.context  # where the caller is this node's own agent
        self._inherited = {*request.binding.inherited(opening)}
        self._sent_taints: tuple[Taint, ...] = ()
        self._taken: set[object] = set()
        self._version: object = None
        self._state: object = None
        self._looking = asyncio.Lock()
        self.sent: dict[Label, None] = {}
        self.changes = 0

    def of_sender(self, to_service: bool) -> contexts.Context | None:
        return self._own if to_service else self._work.context

    def is_current(self) -> bool:
        """Say cheaply whether nothing has been written to the store since the last `refresh`."""
        return self._version is not None and self._version == self._call.node.store.version()

    async def refresh(self) -> None:
        call = self._call
        async with self._looking:
            version = call.node.store.version()
            if self._own is not None:
                traceparent = call.incoming.headers.get("traceparent")
                self._own = await contexts.context_of_own_call(
                    call.node.store, call.snapshot.peer, context_life(call), traceparent
                )
            await self._work.refresh()
            # A new read of the same kind is no change, or two sockets would put each other's every frame on record.
            known = filter(None, (self._own, self._work.context))
            state = [(each.names, each.summary.derivation.taints, *each.summary[2:]) for each in known]
            if state != self._state:
                self._state = state
                self._changed()
            self._version = version

    def note_statement(self, message: Message) -> None:
        """A frame may state the purpose and the patient, as a Live session's setup does."""
        stated = message.purpose or self._purpose, message.subject or self._subject
        if stated != (self._purpose, self._subject):
            self._purpose, self._subject = stated
            self._changed()

    def stamp(self, call: Call, to_service: bool) -> Derivation:
        """Bring the call's leg up to date, and return what its frames derive from."""
        sender, own = self.of_sender(to_service), self._own
        purpose, patient = purpose_in(call, own, self._purpose) if own else self._purpose, self._patient()
        leg = call.leg._replace(purpose=purpose, patient_digest=patient and call.node.audit.patient_digest(patient))
        context = own or sender
        call.leg = context.stamp(leg) if context and context.names else leg
        derivation = sender.summary.derivation if sender else Derivation()
        if to_service:
            return derivation
        # A session remembers what it was sent, even once the work that the caller did it for is over.
        labels = [*self._inherited, *([claim_of(self._sent_taints)] if self._sent_taints else ())]
        return contexts.derived_from_labels(call.snapshot, call.leg, labels, derivation)

    async def take(self, call: Call, cleared: Cleared, to_service: bool, inherited: tuple[Label, ...] = ()) -> None:
        """Note what one end is about to read."""
        if to_service:
            new = {each.item.label: None for each in cleared.sent if each.item.notice is None}.keys() - self.sent.keys()
            self.sent |= dict.fromkeys(new)
            taints = join([*self._sent_taints, *(Taint.parse(each) for label in new for each in label.taints)])
            if taints != self._sent_taints or not self._inherited.issuperset(inherited):
                self._sent_taints, self._inherited = taints, {*self._inherited, *inherited}
                self._changed()
        reader, read = self.of_sender(not to_service), (to_service, *cleared.read)
        if reader is not None and not (cleared.continues and read in self._taken):
            taken = self._taken
            await reader.take(call.snapshot, call.leg, cleared, patient=self._patient(), elsewhere=not to_service)
            taken.add(read)

    def _patient(self) -> str | None:
        if self._subject is not None:
            return patient_token(self._subject)
        return self._own.summary.patient if self._own else None

    def _changed(self) -> None:
        self.changes, self._taken = self.changes + 1, set()
