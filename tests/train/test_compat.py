"""What train/compat.py relies on in torch and Transformers. A new release that breaks one fails here first."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaModel

from tokenmill.train import compat


@pytest.fixture
def group():
    was_there = dist.is_initialized()  # an engine that ran in this process leaves its own
    if not was_there:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.new_group(backend="gloo")
    if not was_there:
        dist.destroy_process_group()


def adamw_step(gradient, grad_scale=None, discard=0.0):
    weight = nn.Parameter(torch.ones(3))
    weight.grad = gradient.clone()
    optimizer = torch.optim.AdamW([weight], lr=0.1, eps=1.0, fused=True)  # with this eps, the gradient's size counts
    if grad_scale:
        compat.set_step_conditions(optimizer, torch.tensor(grad_scale), torch.tensor(discard))
        assert compat.step_conditions(optimizer) == (grad_scale, discard)
    optimizer.step()
    return weight.detach(), optimizer.state[weight]


def test_fused_adamw_unscales_and_discards_by_two_tensors():
    gradient = torch.tensor([1.0, -2.0, 3.0])
    torch.testing.assert_close(adamw_step(8 * gradient, grad_scale=8.0), adamw_step(gradient))
    weight, state = adamw_step(gradient, grad_scale=1.0, discard=1.0)
    assert weight.tolist() == [1, 1, 1]
    assert state["step"] == 0
    assert not state["exp_avg"].any()


def test_the_list_operations_work_in_place_and_cast():
    halves = [torch.zeros(2, dtype=torch.bfloat16)]
    compat.foreach_copy_(halves, [torch.tensor([1.0, 2.0])])
    compat.foreach_mul_(halves, 2)
    compat.foreach_addcmul_(halves, [torch.ones(2, dtype=torch.bfloat16)], [torch.ones(2, dtype=torch.bfloat16)], -1)
    assert halves[0].tolist() == [1, 3]


def test_the_fp8_matmul_applies_both_scales():
    left, right = torch.ones(2, 16, 16).to(torch.float8_e4m3fn)
    result = compat.scaled_mm(left, right.T, torch.tensor(2.0), torch.tensor(0.25), out_dtype=torch.float32)
    assert result.unique().tolist() == [8]


def test_the_softmax_backward_is_autograds():
    scores, upstream = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    weights = scores.softmax(-1)
    (expected,) = torch.autograd.grad(weights, scores, upstream)
    torch.testing.assert_close(compat.softmax_backward(upstream, weights.detach(), -1, torch.float32), expected)


def test_a_tensor_in_a_parameters_slot_takes_its_place():
    layer = nn.Linear(2, 1, bias=False)
    compat.parameter_slots(layer)["weight"] = torch.tensor([[3.0, 4.0]])
    assert layer(torch.ones(2)).item() == 7


def test_a_model_is_built_with_the_attention_that_was_set():
    config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    compat.set_attention(config, "eager")  # the only one that gives its weights
    assert LlamaModel(config)(torch.tensor([[1, 2]]), output_attentions=True).attentions[0].shape == (1, 1, 2, 2)


def test_a_hook_of_ddp_is_seen(group):
    model = DistributedDataParallel(nn.Linear(2, 2), process_group=group)
    assert not compat.has_comm_hook(model)
    model.register_comm_hook(group, allreduce_hook)
    assert compat.has_comm_hook(model)


def test_a_group_counts_its_collectives_and_takes_a_timeout(group):
    before = compat.collectives_begun(group)
    whole = torch.zeros(2)
    compat.all_gather(whole, torch.ones(2), group)
    assert whole.tolist() == [1, 1]
    assert compat.collectives_begun(group) == before + 1
    compat.set_timeout(group, timedelta(seconds=77))
    assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=77)


def test_two_connections_to_the_rendezvous_share_its_keys(group):
    compat.rendezvous_store().set("contract", "kept")
    assert compat.rendezvous_store().get("contract") == b"kept"


def test_the_compilers_settings_exist_and_its_counters_count():
    from tokenmill.train.ops.selection import DYNAMO_SETTINGS

    before = compat.compile_counters["stats"]["unique_graphs"]
    with compat.dynamo_settings(DYNAMO_SETTINGS):  # which raises for a name that it does not know
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert compat.compile_counters["stats"]["unique_graphs"] == before + 1


def test_the_compiler_names_its_cache_and_finds_no_triton_for_a_cpu():
    assert "torchinductor" in compat.default_compile_cache()
    assert compat.has_triton() is False
