"""Run every benchmark, one after another and each in a process of its own. Exits 1 if any does."""

import subprocess
import sys

NAMES = (
    "gateway",
    "live_sealed",
    "outbound",
    "live",
    "following",
    "sealing",
    "policy",
    "content",
    "phi",
    "video",
    "speech",
    "planner",
    "state",
    "audit",
    "faults",
    "agentdojo",
    "protocols",
)

failed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
        failed.append(name)
sys.exit(f"\nThese failed or missed a target: {', '.join(failed)}" if failed else 0)
