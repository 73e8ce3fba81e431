"""The cost of collectives on a full mesh within each server, with one network port a rank between servers."""

import math
from collections.abc import Mapping

from npulab.simulator.cost import memory_time
from npulab.simulator.device import Device
from npulab.simulator.tasks import Exchange, Group
from npulab.simulator.work import MEMORY, Demand, Engine

NETWORK = "network"


def collective_demand(
    exchange: Exchange, nbytes: int, group: Group, rank: int, device: Device, slow_links: Mapping[frozenset[int], float]
) -> Demand:
    """One rank's part in an exchange of an `nbytes` buffer: first among its server's ranks, then between servers."""
    links, costs = device.links, device.costs
    server = rank // links.ranks_per_server
    near = [peer for peer in group if peer != rank and peer // links.ranks_per_server == server]
    far = [peer for peer in group if peer // links.ranks_per_server != server]
    servers = len({peer // links.ranks_per_server for peer in group})
    to_each_peer, to_network = _shares(exchange, len(group), len(near) + 1, servers)

    def slowdown(peer: int) -> float:
        return slow_links.get(frozenset((rank, peer)), 1.0) / links.efficiency

    mesh = [(f"link {peer}", nbytes * to_each_peer / links.peer_gb_s * slowdown(peer)) for peer in near]
    network = nbytes * to_network / links.network_gb_s * max(map(slowdown, far), default=0.0)
    memory = memory_time(2 * nbytes, device)
    latency = costs.collective_ns + costs.collective_peer_ns * len(near) + costs.network_hop_ns * 2 * (servers - 1)
    transfer = max((busy for _, busy in mesh), default=0.0) + network
    loads = (*mesh, (NETWORK, network), (MEMORY, memory))
    return Demand(latency + math.ceil(max(transfer, memory)), Engine.COLLECTIVE, loads=loads)


def _shares(exchange: Exchange, ranks: int, local: int, servers: int) -> tuple[float, float]:
    """The share of the buffer that goes to each peer in the server, and the share that crosses the network."""
    if exchange is Exchange.SEND:
        return 1.0, 1.0
    if exchange is Exchange.ALL_TO_ALL:
        return 1 / ranks, (ranks - local) / ranks
    # An all-reduce is a reduce-scatter and an all-gather; a broadcast is a scatter and an all-gather, and a reduce
    # is a broadcast run backward.
    phases = 2 if exchange in (Exchange.ALL_REDUCE, Exchange.BROADCAST, Exchange.REDUCE) else 1
    return phases / local, phases / local * (servers - 1) / servers
