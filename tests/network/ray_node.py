"""Start a Ray node, print its id, and stay:  python ray_node.py ADDRESS HEAD_ADDRESS CPUS

It is `ray start` without the dashboard, the autoscaler and the two agents, which take most of a
new node's CPU time and serve only metrics, job submission and `runtime_env`.
"""

import re
import signal
import sys
from unittest import mock

from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import persist_port


def start_without_agents(command, kind, start=services.start_ray_process, **options):
    """A raylet waits for its agents to name their ports, and ends when an agent does."""
    if kind == "raylet":
        flags = dict(word.split("=", 1) for word in command if "=" in word)
        for port in ("metrics_agent", "metrics_export", "dashboard_agent_listen"):
            persist_port(flags["--session_dir"], flags["--node_id"], f"{port}_port", -1)
        idle = r'\1sh -c "sleep infinity"'
        command = [re.sub(r"^(--\w+_agent_command=).*", idle, word) for word in command]
    return start(command, kind, **options)


address, head, cpus = sys.argv[1:]
settings = RayParams(
    node_ip_address=address,
    num_cpus=int(cpus),
    object_store_memory=500 << 20,
    min_worker_port=10002,
    max_worker_port=19999,
    no_monitor=True,
    runtime_env_agent_port=7000,  # or the raylet waits for that too
    **({"gcs_server_port": 6379} if address == head else {"gcs_address": f"{head}:6379"}),
)
with (
    mock.patch.object(services, "start_ray_process", start_without_agents),
    mock.patch.object(Node, "start_api_server"),
    # Ray would look for a route to the internet, to learn its own address.
    mock.patch.object(services, "get_node_ip_address", return_value=address),
):
    node = Node(settings, head=address == head, shutdown_at_exit=False, spawn_reaper=False)
print(node.node_id, flush=True)
signal.pause()
