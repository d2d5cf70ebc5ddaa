"""One call to an agent, as a piece of its work: what it reads there, and what its replies therefore carry."""

import time
from collections.abc import Mapping

from partseal.core.derivation import Derivation
from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.label import Label
from partseal.node import contexts
from partseal.node.call import Call
from partseal.node.contexts import Change, Context, session_name
from partseal.node.tasks import Tasks
from partseal.policy.following import join

_AFTER_A_BREAK = 3600  # for how many seconds an agent is taken to work on after its call broke off


class Work:
    """`context` is None for a service that keeps nothing from one call to the next."""

    def __init__(self, call: Call, tasks: Tasks) -> None:
        node, agent = call.node, call.snapshot.principal(tasks.agent)
        self._call, self._tasks, self._is_own = call, tasks, agent.name == node.name
        self._remembered = contexts.remembered_by(agent)
        self._is_service = agent.name in node.config.services
        self.context: Context | None = None
        self.name: str | None = None  # None for a fetch, which begins no work
        self.traceparent: str | None = None
        self._unfinished = self._has_task = False

    async def open(self, request: Message, *, begins: bool) -> None:
        """Find the contexts that the request belongs to. Its sender has been found to own them."""
        if self._is_service and not self._remembered:
            return
        call, node = self._call, self._call.node
        wanted = call.incoming.headers.get("traceparent") if self._is_own else None
        if begins and not self._is_service:
            earlier = (await self._of_task(request.task)).names if request.task else []
            self.traceparent = await contexts.new_traceparent(node.store, self._tasks.agent, wanted)
            self.name = str(contexts.work_of(self.traceparent))
            names = filter(None, [*earlier, session_name(None, request.session)])
            sessions = [name for name in dict.fromkeys(names) if name not in self._remembered]
            # No session is handed out after a loss, so one that has no context then has lost it.
            needed = bool(sessions) and node.store.lost_at is not None
            self.context = self._context(*sessions or [self.name])
            # New work has read nothing.
            if sessions or self._remembered:
                (await self.context.refresh(needed=needed)).renew()
                if sessions and any(self.context.is_gone(each) for each in self.context.names if each not in sessions):
                    raise contexts.lost()
        else:
            self.context = await self._of_task(request.task)
            if self._is_own:
                work = next(iter(self._last_work(request.task)), None)
                self.traceparent = await contexts.traceparent_for_a_fetch(node.store, node.name, wanted, work)
        if call.leg.context is None and self.context.names:
            call.leg = self.context.stamp(call.leg)

    async def read(self, request: Message, cleared: Cleared, patient: str | None) -> None:
        """Note what the agent is about to get, with all that was read in the tasks that the request refers to."""
        if (context := self.context) is None:
            return
        more: list[Change] = []
        if self.name is not None:
            more += context.linking(self.name)
            more += (
                [(contexts.unfinished_key(context.agent), self.name.encode(), contexts.UNTIL_SETTLED)]
                if self._is_own
                else []
            )
            self._unfinished = self._is_own
        await context.take(
            self._call.snapshot, self._call.leg, cleared, patient=patient, more=more if self.name else None
        )
        for task in request.uses:
            if task != request.task:
                await context.add_reads_of(await self._of_task(task))

    async def answered(self, reply: Message) -> None:
        """Link the work to the sessions that a reply names, and note whether its task has settled."""
        self._has_task = self._has_task or any(task for task, _ in reply.creates)
        if self.context is not None and self.name is not None:
            await self.context.link(self.name, filter(None, (session_name(*each) for each in reply.creates)))
        if reply.final and reply.creates and not reply.listing and self._is_own:
            turns = self._tasks.history.turns
            named = [turns[task] for task, _ in reply.creates if task and task in turns]
            self._finish({self.name, *(work for each in named for work in each.settle())})

    def close(self, *, broken: bool = False) -> None:
        """The call is over. An agent still works on a task that has not settled, and may on a call that broke off."""
        if self._unfinished and not self._has_task:
            self._finish({self.name}, b"%d" % (time.time() + _AFTER_A_BREAK) if broken else None)

    async def refresh(self, reply: Message | None = None) -> None:
        if self.context is not None:
            session = session_name(*reply.creates[0]) if reply and len(reply.creates) == 1 else None
            begun = (self.name, session) if self.name and session else None
            await self.context.refresh(needed=not self._is_service, begun=begun)

    async def derivations(
        self, reply: Message | None, inherited: tuple[Label, ...] = ()
    ) -> Mapping[str | None, Derivation]:
        """Return what a reply derives from: under None, and in a list for each task too."""
        call = self._call
        derivation = Derivation() if self.context is None else self.context.summary.derivation
        if self.context is not None and self.context.names and call.leg.sender.name == call.node.name:
            _, _, purpose, patient = self.context.summary
            digest = call.leg.patient_digest or (patient and call.node.audit.patient_digest(patient))
            call.leg = self.context.stamp(call.leg)._replace(purpose=call.leg.purpose or purpose, patient_digest=digest)
        if reply is None or self.context is None or not (reply.listing and reply.creates):
            return {None: contexts.derived_from_labels(call.snapshot, call.leg, inherited, derivation)}
        self.context.listed = {task: await self._of_task(task) for task, _ in reply.creates if task}
        listed = {task: each.summary.derivation for task, each in self.context.listed.items()}
        taints = join(taint for each in listed.values() for taint in each.taints)
        if call.leg.sender.name == call.node.name:
            reads = {read for each in listed.values() for read in each.reads.values()}
            call.leg = call.leg._replace(derives_from=tuple(sorted(reads)))
        return {None: Derivation(taints, from_elsewhere=True), **listed}

    async def follow(self, work: str | None, task: str | None) -> None:
        """For a notification: take the contexts of the work that set its webhook, and those of its task."""
        self.context = await self._of_task(task, work)
        self.name = work

    async def _of_task(self, task: str | None, *works: str | None) -> Context:
        return await self._context(*filter(None, [*works, *self._last_work(task)])).refresh(needed=True)

    def _last_work(self, task: str | None) -> list[str]:
        """Each turn's work is linked to the sessions of the turn before. Turns from the first release name no work."""
        turns = self._tasks.history.turns.get(task, ()) if task else ()
        return [turn.work for turn in reversed(turns) if turn.work][:1]

    def _context(self, *names: str) -> Context:
        return Context(self._call.node.store, self._tasks.agent, context_life(self._call), [*names, *self._remembered])

    def _finish(self, names: set[str | None], end: bytes | None = None) -> None:
        key = contexts.unfinished_key(self._tasks.agent)
        self._call.node.store.update_soon(
            [(key, name.encode(), end) for name in names if name], context_life(self._call)
        )
        self._unfinished = False


def context_life(call: Call) -> float:
    """A context outlives the tasks that it covers."""
    return 2 * call.node.config.limits.task_life
