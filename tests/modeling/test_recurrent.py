"""The recurrent mixers against a plain reference in fp64 and Transformers' fallbacks."""

import copy
import inspect

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import HYBRID_STYLE, RETRO_STYLE, build_model, largest_tensor_during, random_ids
from torch.nn.functional import conv1d, logsigmoid, normalize, pad, silu, softplus

from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM, recurrence
from tokenmill.modeling.layers import SharedInput
from tokenmill.modeling.recurrent import Decay
from tokenmill.modeling.short_convolution import Layout

KINDS = ("kda", "gdn", "gla")


def reference(q, k, v, g, beta, state):
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        new = v[:, t]
        if beta is not None:
            new = beta[:, t, :, None] * (new - torch.einsum("bhkv,bhk->bhv", state, k[:, t]))
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], new)
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]))
    return torch.stack(outputs, 1), state


def inputs(kind, length, strength, keys=8, values=5):
    torch.manual_seed(length)
    q, k = normalize(torch.randn(2, 2, length, 3, keys), dim=-1)
    g = -strength * torch.rand(2, length, 3, 1 if kind == "gdn" else keys)
    beta = None if kind == "gla" else torch.rand(2, length, 3)
    return [q, k, torch.randn(2, length, 3, values), g, beta, torch.randn(2, 3, keys, values)]


def ours(q, k, v, g, beta, state):
    return recurrence.scan(q, k, v, g.exp(), beta, state)


def with_gradients(function, tensors, dtype=torch.float32):
    tensors = [x if x is None else x.detach().to(dtype).requires_grad_() for x in tensors]
    output, state = function(*tensors)
    loss = output.sin().sum() + state.cos().sum()
    return [x.float() for x in (output, state, *torch.autograd.grad(loss, [x for x in tensors if x is not None]))]


@given(kind=st.sampled_from(KINDS), length=st.integers(1, 150), strength=st.sampled_from([0.01, 2, 60, 1e4]))
def test_outputs_and_gradients_follow_the_recurrence(kind, length, strength):
    tensors = inputs(kind, length, strength)
    expected = with_gradients(reference, tensors, torch.float64)
    torch.testing.assert_close(with_gradients(ours, tensors), expected, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strength", [1, 30])
def test_transformers_fallbacks_agree(kind, strength):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    kimi = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")

    def theirs(q, k, v, g, beta, state):
        if kind == "gla":  # a limit of KDA
            v, beta = v * 2.0**30, torch.full(v.shape[:3], 2.0**-30)
        rule = torch_chunk_gated_delta_rule if kind == "gdn" else kimi.chunk_kimi_delta_attention
        g = g[..., 0] if kind == "gdn" else g
        rule = inspect.unwrap(rule)  # Transformers 5.17 would hand over to fla-core, even on a CPU
        return rule(q * 8**0.5, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)

    tensors = inputs(kind, 83, strength)
    torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(theirs, tensors), atol=3e-4, rtol=1e-3)


def test_memory_is_linear_in_the_length():
    def largest(length):
        return largest_tensor_during(lambda: with_gradients(ours, inputs("kda", length, 1)))

    assert largest(512) == 4 * largest(128)


def plain_mixer(kind, w, x, heads):
    """The layer as its papers describe it, from the weights by name."""

    def project(name):
        weights = [w[key] for key in (f"{name}.weight", f"{name}.0.weight", f"{name}.1.weight") if key in w]
        return torch.linalg.multi_dot([x[0], *(m.T for m in weights)])[None] + w.get(f"{name}.1.bias", 0)

    def convolved(name):
        taps = w[f"{name}_conv.weight"][:, None]
        return silu(conv1d(pad(project(f"{name}_proj").mT, (3, 0)), taps, groups=len(taps))).mT

    q, k, v = (convolved(name).unflatten(-1, (heads, -1)) for name in "qkv")
    if kind == "gla":
        g, beta = logsigmoid(project("gk_proj")).view(k.shape) / 16, None
    else:
        q, k = (z / (z.square().sum(-1, keepdim=True) + 1e-6).sqrt() for z in (q, k))
        steps = softplus(project("f_proj" if kind == "kda" else "a_proj") + w["decay.dt_bias"])
        g, beta = -w["decay.A_log"].exp()[:, None] * steps.unflatten(-1, (heads, -1)), project("b_proj").sigmoid()
    o, _ = reference(q / k.shape[-1] ** 0.5, k, v, g, beta, x.new_zeros(1, heads, k.shape[-1], v.shape[-1]))
    o = o / (o.square().mean(-1, keepdim=True) + 1e-6).sqrt() * w["o_norm.weight"]
    return (o.flatten(2) * (torch.sigmoid if kind == "kda" else silu)(project("g_proj"))) @ w["o_proj.weight"].T


@pytest.mark.parametrize("kind", KINDS)
def test_the_whole_mixer_follows_its_description(kind):
    mixer = build_model(**HYBRID_STYLE | {"layer_pattern": [kind]}).model.layers[0].linear_attn
    for parameter in mixer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    x, weights = torch.randn(1, 45, 32), {name: p.double() for name, p in mixer.named_parameters()}
    results = [mixer(x, Layout(), None)[0], plain_mixer(kind, weights, x.double(), heads=2).float()]
    gradients = [torch.autograd.grad(y.sin().sum(), list(mixer.parameters())) for y in results]
    torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), atol=5e-4, rtol=1e-3)


@pytest.fixture(params=[{}, {"linear_conv_kernel_dim": 0}, {"layer_pattern": ["gla", "none", "attention", "kda"]}])
def model(request):
    return build_model(**HYBRID_STYLE | request.param)


def close(first, second):
    torch.testing.assert_close(first, second, atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_any_way_to_feed_a_cache_gives_the_same_logits_and_state_size(model):
    x, sizes = random_ids(2, 70), set()
    for pieces in ([33, 37], [1] * 70, [2, 1, 67]):
        cache, logits = transformers.DynamicCache(config=model.config), []
        for piece in x.split(pieces, dim=1):
            logits.append(model(piece, past_key_values=cache).logits)
            states = [*cache.layers[0].conv_states.values(), *cache.layers[0].recurrent_states.values()]
            sizes.add(sum(state.numel() for state in states if state is not None))
        close(torch.cat(logits, 1), model(x).logits)
    assert len(sizes) == 1


@torch.no_grad()
@pytest.mark.parametrize("rows", [1, 2])
def test_padding_anywhere_leaves_no_trace_also_in_a_continued_cache(model, rows):
    x, mask = random_ids(rows, 20), torch.ones(rows, 20, dtype=torch.long)
    mask[0, :7] = mask[0, 12:14] = mask[0, 15] = 0
    positions, cache = (mask.cumsum(1) - 1).clamp(min=0), transformers.DynamicCache(config=model.config)
    parts = [
        model(x[:, a:b], attention_mask=mask[:, :b], position_ids=positions[:, a:b], past_key_values=cache).logits
        for a, b in ((0, 13), (13, 19), (19, 20))
    ]
    close(torch.cat(parts, 1)[0, mask[0] == 1], model(x[:1, mask[0] == 1]).logits[0])


@pytest.mark.parametrize("boundary", [1, 31, 32, 50])
def test_a_document_is_untouched_by_the_one_before_and_no_token_by_a_later_one(model, boundary):
    x, positions = random_ids(1, 70), torch.tensor([[*range(boundary), *range(70 - boundary)]])
    logits = model(x, position_ids=positions).logits
    earlier, later = (torch.where((torch.arange(70) < boundary) == side, x + 1, x) for side in (True, False))
    assert model(earlier, position_ids=positions).logits[:, boundary:].equal(logits[:, boundary:])
    assert model(later).logits[:, :boundary].equal(model(x).logits[:, :boundary])


def test_a_static_cache_works_and_a_rollback_is_refused(model):
    x, mask = random_ids(2, 6), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    options = {"attention_mask": mask, "max_new_tokens": 6, "pad_token_id": 0}
    assert model.generate(x, cache_implementation="static", **options).equal(model.generate(x, **options))
    with pytest.raises(ValueError, match="rolled back"):
        model.generate(x[:1].repeat(1, 3), prompt_lookup_num_tokens=2, max_new_tokens=4)


def test_decays_start_in_their_range_also_in_bf16():
    config = TokenmillConfig(vocab_size=8, hidden_size=8, layer_pattern=["kda", "gdn"], linear_num_heads=500)
    model = TokenmillForCausalLM._from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        for value in (parameter.float(), model.initial_value(name, parameter.shape, 0)):
            if name.endswith("A_log"):
                assert 0.009 < value.exp().min() < 2
                assert 15 < value.exp().max() < 16.1
            if name.endswith("dt_bias"):
                assert 0.0009 < softplus(value).min() < 0.002
                assert 0.05 < softplus(value).max() < 0.11


def as_the_trainer_runs_it(model, dtype):
    """Half-precision weights but for the decay's, with fused projections and without autocast."""
    working = copy.deepcopy(model)
    for module in working.modules():
        if isinstance(module, SharedInput):
            module.is_fused = True
        if not isinstance(module, Decay):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)
    return working


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float16, 0.01)])
@pytest.mark.parametrize("style", [HYBRID_STYLE, RETRO_STYLE], ids=["hybrid", "retro"])
def test_half_precision_weights_give_the_gradients_of_fp32(style, dtype, tolerance):
    model, ids = build_model(**style, initializer_range=0.05), random_ids(2, 40)
    options = {"position_ids": (torch.arange(40) % 25).expand(2, -1)}
    if model.config.retrieval_layers:
        options = {"neighbor_ids": torch.randint(-1, 64, (2, 10, 2, 8))}
        for block in model.model.layers[1:]:  # at 0 it would keep gradients from all of Retro's layers
            torch.nn.init.normal_(block.retrieval.cross_attn.o_proj.weight, std=0.05)
    working = as_the_trainer_runs_it(model, dtype)
    for each in (model, working):
        (1024 * each(ids, labels=ids, use_cache=False, **options).loss).backward()  # scaled, as fp16 needs
    for (name, exact), rounded in zip(model.named_parameters(), working.parameters(), strict=True):
        if not name.endswith("k_proj.bias"):  # a softmax all but cancels it
            assert (rounded.grad - exact.grad).norm() < tolerance * exact.grad.norm(), name


@torch.no_grad()
def test_decays_states_and_angles_keep_fp32_beside_bf16_weights():
    model = as_the_trainer_runs_it(build_model(**HYBRID_STYLE), torch.bfloat16)
    cache = transformers.DynamicCache(config=model.config)
    model(random_ids(1, 3), past_key_values=cache)
    for index in (0, 2, 3):
        assert model.model.layers[index].linear_attn.log_decay(torch.ones(1, 1, 32).bfloat16()).dtype == torch.float32
        assert cache.layers[index].recurrent_states[0].dtype == torch.float32

    attention = build_model(**RETRO_STYLE).model.layers[1].retrieval.cross_attn
    x = torch.randn(4, 1, attention.head_dim).bfloat16()
    assert attention._rotate(x, first=1001).equal(attention._rotate(x.float(), first=1001).bfloat16())
