"""Chunked cross-attention: its causal shift, its masks, its cache and its cost."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import RETRO_STYLE, build_model, random_ids
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tokenmill.modeling import RetrievalCache

CHUNK = RETRO_STYLE["retrieval_chunk_length"]


def trained_model(**fields):
    model = build_model(**RETRO_STYLE | fields)
    for name, parameter in model.named_parameters():
        if "cross_attn.o_proj" in name:
            parameter.data.normal_(std=0.2)
    return model


MODEL = trained_model()


def neighbors_for(x, count=2):
    return random_ids(len(x), x.shape[1] // CHUNK, count, 2 * CHUNK)


def changed_positions(first, second):
    return (first != second).any(-1).any(0).nonzero()[:, 0].tolist()


@given(length=st.integers(CHUNK, 22), data=st.data())
def test_neighbors_are_seen_from_their_chunks_last_position_and_no_token_before_its_own(length, data):
    x = random_ids(3, length)
    neighbors = neighbors_for(x)
    logits = MODEL(x, neighbor_ids=neighbors).logits
    chunk, token = data.draw(st.integers(0, length // CHUNK - 1)), data.draw(st.integers(0, length - 1))
    other_neighbors, other_x = neighbors.clone(), x.clone()
    other_neighbors[1, chunk, 1, -1] += 1
    other_x[1, token] += 1
    for changed, first in (
        (MODEL(x, neighbor_ids=other_neighbors).logits, chunk * CHUNK + CHUNK - 1),
        (MODEL(other_x, neighbor_ids=neighbors).logits, token),
    ):
        assert changed_positions(changed, logits)[0] == first
        assert changed[::2].equal(logits[::2])


def test_in_the_last_layer_a_chunks_neighbors_reach_exactly_one_window():
    model, x = trained_model(retrieval_layers=[2]), random_ids(1, 16)
    neighbors = neighbors_for(x)
    other = neighbors + (torch.arange(4) == 1)[:, None, None]
    assert changed_positions(*(model(x, neighbor_ids=ids).logits for ids in (neighbors, other))) == [7, 8, 9, 10]


def test_padding_and_missing_neighbors_are_masked():
    x = random_ids(2, 14)
    neighbors = neighbors_for(x, count=3)
    padded = neighbors.clone()
    padded[:, :, 2], padded[..., 5:] = -1, -1
    torch.testing.assert_close(*(MODEL(x, neighbor_ids=ids).logits for ids in (padded, neighbors[:, :, :2, :5])))
    assert MODEL(x, neighbor_ids=torch.full_like(neighbors, -1)).logits.equal(MODEL(x).logits)


def test_new_retrieval_layers_change_nothing():
    model, x = build_model(**RETRO_STYLE), random_ids(2, 14)
    assert model(x, neighbor_ids=neighbors_for(x)).logits.equal(model(x).logits)


@given(pieces=st.lists(st.integers(1, 9), min_size=1, max_size=8))
def test_a_cache_gives_the_logits_of_a_full_pass(pieces):
    x, logits, done = random_ids(2, sum(pieces)), [], 0
    neighbors = neighbors_for(x)
    caches = {"past_key_values": transformers.DynamicCache(config=MODEL.config), "retrieval_cache": RetrievalCache()}
    for piece in x.split(pieces, dim=1):
        start, done = done, done + piece.shape[1]
        logits.append(MODEL(piece, neighbor_ids=neighbors[:, start // CHUNK : done // CHUNK], **caches).logits)
    torch.testing.assert_close(torch.cat(logits, 1), MODEL(x, neighbor_ids=neighbors).logits, atol=1e-4, rtol=1e-4)


def test_neighbors_that_do_not_fit_are_refused():
    x = random_ids(2, 14)
    with pytest.raises(ValueError, match=r"Give \[2, 3,"):
        MODEL(x, neighbor_ids=neighbors_for(x)[:, :2])
    with pytest.raises(ValueError, match="no retrieval layers"):
        build_model()(x, neighbor_ids=neighbors_for(x))


@pytest.mark.parametrize("count", [1, 3])
def test_the_flops_are_those_that_torch_counts(count):
    x = random_ids(2, 16)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        MODEL(x, neighbor_ids=neighbors_for(x, count))
    assert 3 * counter.get_total_flops() == x.numel() * MODEL.flops_per_token(16, count)
