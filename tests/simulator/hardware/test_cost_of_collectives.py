"""What must hold of the cost of collectives however it is calibrated."""

import pytest

from npulab.simulator.hardware.device import load_device
from npulab.simulator.hardware.links import collective_demand, route_of
from npulab.simulator.program.tasks import Exchange
from tests.support.devices import device_with

MESH, SWITCH = load_device("910B2"), load_device("910_93")
GB = 10**9


def route(ranks, device, nbytes=GB, exchange=Exchange.ALL_REDUCE):
    return route_of(exchange, nbytes, tuple(range(ranks)), 0, device, {})


def duration(ranks, device, nbytes=GB, exchange=Exchange.ALL_REDUCE):
    return collective_demand(exchange, nbytes, tuple(range(ranks)), 0, device, {}).duration


@pytest.mark.parametrize(
    ("device", "ranks", "exchange", "ns"),
    [
        (MESH, 2, Exchange.ALL_REDUCE, GB / 28),
        (MESH, 8, Exchange.ALL_REDUCE, GB / 4 / 28),
        (MESH, 8, Exchange.ALL_GATHER, GB / 8 / 28),
        (MESH, 2, Exchange.SEND, GB / 28),
        (SWITCH, 2, Exchange.ALL_GATHER, GB / 2 / 224),
        (SWITCH, 16, Exchange.ALL_GATHER, GB * 14 / 16 / 196),
    ],
)
def test_the_busiest_link_follows_from_the_topology_and_is_never_beaten(device, ranks, exchange, ns):
    assert route(ranks, device, exchange=exchange).needs.link == pytest.approx(ns)
    assert duration(ranks, device, exchange=exchange) > ns


@pytest.mark.parametrize(
    ("ranks", "nbytes", "algorithm"),
    [
        (8, GB, "mesh"),
        (64, GB, "mesh, then halving-doubling"),
        (96, 1024, "mesh, then halving-doubling"),
        (96, GB, "mesh, then ring"),
    ],
)
def test_the_algorithm_between_servers_follows_their_number_and_the_size(ranks, nbytes, algorithm):
    assert route(ranks, MESH, nbytes).algorithm == algorithm


@pytest.mark.parametrize("device", [MESH, SWITCH], ids=["mesh", "switch"])
@pytest.mark.parametrize("exchange", Exchange)
def test_a_larger_aligned_message_is_never_quicker(exchange, device):
    durations = [duration(8, device, nbytes, exchange) for nbytes in (0, 1 << 12, 1 << 20, 1 << 26, 1 << 32)]
    assert durations == sorted(durations)
    assert durations[0] >= device.costs.collective_ns


def test_halving_the_links_doubles_a_large_collective_and_leaves_a_small_one():
    slow = device_with(peer_gb_s=14)
    assert duration(8, slow) / duration(8, MESH) == pytest.approx(2, rel=0.05)
    assert duration(8, slow, 1024) / duration(8, MESH, 1024) == pytest.approx(1, rel=0.05)


def test_an_uneven_all_to_all_takes_as_long_as_its_busiest_link():
    def needs(*parts):
        return route_of(Exchange.ALL_TO_ALL, sum(parts), (0, 1, 2, 8), 0, MESH, {}, parts)

    assert needs(GB, GB, GB, GB) == route_of(Exchange.ALL_TO_ALL, 4 * GB, (0, 1, 2, 8), 0, MESH, {})
    assert needs(GB, 3 * GB, 0, 0).needs.link == pytest.approx(3 * GB / 28)
    assert needs(4 * GB, 0, 0, 0).needs.link == needs(GB, 3 * GB, 0, 0).network_busy == 0
