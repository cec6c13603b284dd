"""What must not happen in a step.

Mixed devices end the rehearsal at once, as they would end a run.
"""

from collections import defaultdict
from typing import Any

from tokenmill.scripts.rehearsal.step import Rehearsal

ALLOWED_SYNCS = 1
# Besides the usual graph, one for a block that gets the same tensor twice, as its input and as a
# shortcut.
GRAPHS_PER_KIND_OF_BLOCK = 2


def problems_of(rehearsal: Rehearsal) -> list[str]:
    syncs = rehearsal.ledger.syncs
    problems = [f"Graph break: {reason}" for reason in rehearsal.graph_breaks]
    problems += _compilations_per_layer(rehearsal)
    if syncs.total() > ALLOWED_SYNCS:
        problems.append(
            f"Extra host sync: the host waits {syncs.total()} times a step, for {'; '.join(syncs)}"
        )
    return problems


def _compilations_per_layer(rehearsal: Rehearsal) -> list[str]:
    if not rehearsal.job.runtime.compiled:
        return []
    blocks = rehearsal.engine.prepared[0].blocks
    problems = []
    layers_by_kind: defaultdict[Any, list[int]] = defaultdict(list)
    graphs_by_kind: defaultdict[Any, set[frozenset[str]]] = defaultdict(set)
    windows = rehearsal.job.model.config.windows()
    for layer, (block, window) in enumerate(zip(blocks, windows, strict=True)):
        graphs = rehearsal.ledger.graphs_by_block[block]
        if not graphs:
            problems.append(f"Not compiled: layer {layer} runs eager")
        weights = [
            (name, weight.shape, weight.requires_grad) for name, weight in block.named_parameters()
        ]
        kind = (window, *weights)
        layers_by_kind[kind].append(layer)
        graphs_by_kind[kind].add(frozenset(graphs))
    for kind, layers in layers_by_kind.items():
        count = len(graphs_by_kind[kind])
        if count > GRAPHS_PER_KIND_OF_BLOCK:
            problems.append(
                f"Compilation per layer: layers {layers} are alike, but were compiled {count} times"
            )
    return problems
