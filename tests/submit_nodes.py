"""Start a Ray node for each line of JSON arguments on standard input. The first is the head.

It is a program so that the nodes have an environment of their own. `ray start --address` would not
do: it refuses to run with the setting that keeps Ray on loopback.
"""

import json
import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
for line in sys.stdin:
    node = cluster.add_node(node_ip_address="127.0.0.1", **json.loads(line))
    pids = [info.process.pid for infos in node.all_processes.values() for info in infos]
    print("started", *pids, flush=True)
