"""`--mc2`: overlaps a product with the tensor-parallel collective beside it, in tiles of rows.

It finds the `pairs`, takes the number of tiles for each from its modelled `times`, and does the `cutting`.
"""

from npulab.compiler.graph import Graph
from npulab.compiler.passes.tiling.cutting import cut_pairs
from npulab.compiler.passes.tiling.pairs import find_pairs
from npulab.compiler.passes.tiling.times import best_tiles
from npulab.simulator.hardware.device import Device


def overlap_in_tiles(graph: Graph, device: Device) -> tuple[Graph, int]:
    """The graph, and how many pairs it has cut. It needs fused kernels in their final dtypes."""
    tiles = {pair: count for pair in find_pairs(graph) if (count := best_tiles(pair, device)) > 1}
    return (cut_pairs(graph, tiles) if tiles else graph), len(tiles)
