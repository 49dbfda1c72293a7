"""A pool whose envs run on the nodes of a Ray cluster.

    learner                                     each node
    Pool ─ RayTransport ─ NodeHandle ══ Ray ══► NodeActor ─ a private server and its workers
                 └─ ClusterStats (panics, counters)

The learner addresses *groups*: neighbouring workers of one node, which share one message each
way per step. A node is one group, or several in ready-first mode.
"""

from envloom.client.cluster.make import make_cluster

__all__ = ["make_cluster"]
