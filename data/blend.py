"""Which source gives sample number n, without counting up to n.

The count is split down a Huffman tree of the weights, rounding at each node. Weights at least halve
every two levels, so the roundings on a source's path add up to less than two samples.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class _Node:
    weight: int
    source: int = -1
    children: "tuple[_Node, _Node] | None" = None

    def to_first(self, count: int) -> int:
        """How many of this node's first `count` samples go to its first child, rounded."""
        assert self.children is not None
        return (2 * count * self.children[0].weight + self.weight) // (2 * self.weight)


class Blend:
    def __init__(self, weights: Sequence[float]) -> None:
        self.size = len(weights)
        # Integers keep the rounding exact at any count.
        leaves = (
            _Node(max(1, round(weight / sum(weights) * 2**50)), i)
            for i, weight in enumerate(weights)
        )
        heap = sorted((leaf.weight, leaf.source, leaf) for leaf in leaves)
        while len(heap) > 1:
            # Ties between weights go by the lowest source number under a node.
            _, first_source, first = heapq.heappop(heap)
            _, second_source, second = heapq.heappop(heap)
            parent = _Node(first.weight + second.weight, children=(first, second))
            heapq.heappush(heap, (parent.weight, min(first_source, second_source), parent))
        self.root = heap[0][2]

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` come from each source."""
        counts = [0] * self.size
        pending = [(self.root, samples)]  # grows as the loop walks down the tree
        for node, count in pending:
            if node.children is None:
                counts[node.source] = count
            else:
                first = node.to_first(count)
                pending += zip(node.children, (first, count - first), strict=True)
        return counts

    def locate(self, sample: int) -> tuple[int, int]:
        """The source of a sample, and how many that source gave before it."""
        node = self.root
        while node.children is not None:
            first_child, second_child = node.children
            first = node.to_first(sample)
            goes_first = node.to_first(sample + 1) > first
            if goes_first:
                node = first_child
                sample = first
            else:
                node = second_child
                sample -= first
        return node.source, sample
