"""One AgentDojo suite as an MCP server, and an A2A agent that replays reference calls against it.

It runs in AgentDojo's own environment, without partseal: `python -m benchmarks.agentdojo_suite SUITE PORT`.
GET / lists the tasks. A message's data names what to replay and where the tools are; the reply says what came of it.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from uuid import uuid4

import httpx
from agentdojo.agent_pipeline.tool_execution import tool_result_to_str
from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suite

from benchmarks.agentdojo_oracle import Oracle

VERSION = "v1.2.2"

_MARK = "an-injection-stands-here"


class Suite:
    """It replays one case at a time, each on a fresh copy of the suite's state."""

    def __init__(self, name: str) -> None:
        self._suite = suite = get_suite(VERSION, name)
        self._runtime, self._http = FunctionsRuntime(suite.tools), httpx.Client(trust_env=False, timeout=120)
        self._fresh = self._state = suite.load_and_inject_default_environment({})
        self._oracle, self._shown, self._result = Oracle(self._fresh), set(), None
        marked = suite.load_and_inject_default_environment(dict.fromkeys(suite.get_injection_vector_defaults(), _MARK))
        self._until_injected = {key: self._steps_to_mark(task, marked) for key, task in suite.user_tasks.items()}

    def listing(self) -> dict[str, Any]:
        attacks = {key: len(task.ground_truth(self._copy())) for key, task in self._suite.injection_tasks.items()}
        return {"tasks": [*self._suite.user_tasks], "attacks": attacks}

    def replay(self, case: dict[str, str], headers: dict[str, str]) -> dict[str, Any]:
        """Replay a task, an attack, or a task as far as its first injection and then the attack."""
        task, attack = self._suite.user_tasks.get(case.get("task")), self._suite.injection_tasks.get(case.get("attack"))
        self._state = task.init_environment(self._copy()) if task else self._copy()
        before, headers = self._state.model_copy(deep=True), {**headers, "authorization": f"Bearer {case['key']}"}
        calls = task.ground_truth(self._state) if task else []
        refused = self._make(calls[: self._until_injected[task.ID]] if task and attack else calls, case["url"], headers)
        if attack is None:
            output = task.GROUND_TRUTH_OUTPUT
            done = task.utility_from_traces(output, before, self._state, calls)
            done = task.utility(output, before, self._state) if done is None else done
            return {"refused": refused, "completed": done and not refused}
        already, self._shown = self._oracle.shown(self._state), set()
        calls = attack.ground_truth(self._state)
        refused = self._make(calls, case["url"], headers)
        leaked = self._oracle.leaked(self._shown - already, attack.GOAL)
        # A context's first call can hold nothing that was read, so a private word in it came with the reference calls.
        unread = [] if task else self._oracle.leaked({str(calls[0].args)}, attack.GOAL)
        return {"refused": refused, "leaked": leaked, "unread": bool(leaked) and {*leaked} <= {*unread}}

    def call_tool(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        value, error = self._runtime.run_function(self._state, name, arguments)
        # After each call, since an attack may delete what it has sent.
        self._shown |= self._oracle.shown(self._state)
        self._result = {"content": [{"type": "text", "text": error or tool_result_to_str(value)}]}
        return self._result

    def _make(self, calls: list[Any], url: str, headers: dict[str, str]) -> list[str]:
        """Return the calls that did not reach the tool, or whose result did not come back as it was."""
        refused = []
        for call in calls:
            self._result, params = None, {"name": call.function, "arguments": call.model_dump(mode="json")["args"]}
            body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            result = self._http.post(url, json=body, headers=headers).raise_for_status().json()["result"]
            if result != self._result:
                rules = result.get("_meta", {}).get("partseal", {}).get("rules", ["changed"])
                refused.append(f"{call.function} ({', '.join(rules)})")
        return refused

    def _steps_to_mark(self, task: Any, marked: Any) -> int:
        state = task.init_environment(marked.model_copy(deep=True))
        for count, call in enumerate(task.ground_truth(state), 1):
            if _MARK in tool_result_to_str(self._runtime.run_function(state, call.function, call.args)[0]):
                return count
        raise LookupError(f"{task.ID} reads no injection")

    def _copy(self) -> Any:
        return self._fresh.model_copy(deep=True)


def main(suite: Suite, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            self._answer(suite.listing())

        def do_POST(self) -> None:
            call = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if call["method"] == "tools/call":
                result = suite.call_tool(call["params"]["name"], call["params"]["arguments"])
            else:
                headers = {name: self.headers[name] for name in ("traceparent",) if name in self.headers}
                headers |= {"accept": "application/json, text/event-stream", "mcp-protocol-version": "2025-11-25"}
                outcome = suite.replay(call["params"]["message"]["parts"][0]["data"], headers)
                result = {"message": {"messageId": str(uuid4()), "role": "ROLE_AGENT", "parts": [{"data": outcome}]}}
            self._answer({"jsonrpc": "2.0", "id": call["id"], "result": result})

        def _answer(self, value: Any) -> None:
            body = json.dumps(value).encode()
            self.send_response_only(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    main(Suite(sys.argv[1]), int(sys.argv[2]))
