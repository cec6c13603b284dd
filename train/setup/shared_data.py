"""Scanning the data once for all ranks, and checking that they see the same."""

from tokenmill import InputError
from tokenmill.data.order import Order
from tokenmill.data.sources import Catalog
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed.world import World
from tokenmill.train.inputs.stage_data import all_specs, scan_all


def shared_catalog(recipe: Recipe, world: World, as_in_format_1: bool) -> Catalog:
    """The main rank reads the files' headers, and sends the others what it found."""
    scans = world.on_main(lambda: scan_all(recipe, as_in_format_1))
    catalog = Catalog(scans, as_in_format_1)
    # A host that lacks a file which the main one has fetched or converted does that itself.
    world.together(lambda: list(map(catalog.scan, all_specs(recipe))), may_take_long=True)
    return catalog


def require_same_data(order: Order, world: World) -> None:
    """Ranks may read their own copies of the data, which must agree."""
    digests = {key: source.content.digest for key, source in order.seen.items()}
    views = world.gather((order.request, digests))
    for rank, view in enumerate(views):
        if view != views[0]:
            raise InputError(
                f"Rank {rank} sees other data or another recipe than rank 0. "
                "Copy them to its node again."
            )
