"""The C++ kernels against plain PyTorch in fp64, built for each kind of arithmetic unit that this CPU has."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import SPEEDRUN_STYLE, build_model, largest_tensor_during, metrics, random_ids, run, toy

from tokenmill import InputError
from tokenmill.modeling.masks import TILED
from tokenmill.train.ops import compile_cache, cross_entropy, library, pointwise, tiled_attention

FEATURE = {"plain": "architecture", "AVX2": "avx2", "AVX-512": "avx512_bw", "AVX-512 bf16": "avx512_bf16"}
FEATURE |= {"AMX": "amx_bf16"}
BUILDS = [(units, torch.float32) for units in ("plain", "AVX2", "AVX-512")]
BUILDS += [(units, torch.bfloat16) for units in ("AVX2", "AVX-512 bf16", "AMX")]
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 8e-3}


@pytest.fixture(scope="module", params=BUILDS, ids=str)
def dtype(request):
    units, dtype = request.param
    if not torch.cpu.get_capabilities().get(FEATURE[units]):
        pytest.skip(f"this CPU has no {units}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "cpu_units", lambda: units)
        assert library.has_kernels(dtype)
        yield dtype


def is_close(actual, expected, dtype):
    return (actual.double() - expected).norm() <= TOLERANCE[dtype] * (expected.norm() + expected.numel() ** 0.5)


def first_keys(rows, length, window, document_length):
    columns = torch.arange(length)
    starts = (columns * (torch.rand(rows, length) < 1 / document_length)).cummax(-1).values
    return starts.maximum(columns - window + 1)


def attend(query, key, value, first):
    return tiled_attention.attend(None, query, key, value, first, scaling=0.2)[0].transpose(1, 2)


@settings(max_examples=15)
@given(
    length=st.integers(1, 300),
    width=st.sampled_from([8, 32, 64, 80]),
    group=st.integers(1, 3),
    window=st.sampled_from([1, 33, 150, 10**6]),
    document_length=st.sampled_from([3, 70, 10**6]),
)
@example(length=320, width=64, group=2, window=10**6, document_length=10**6)
def test_attention_and_its_gradients(dtype, length, width, group, window, document_length):
    torch.manual_seed(length)
    joined = torch.randn(2, length, 2 * group + 4, width).to(dtype).requires_grad_()  # as one product leaves them
    first, weights = first_keys(2, length, window, document_length), torch.randn(2, 2 * group, length, width).to(dtype)
    actual = attend(*joined.transpose(1, 2).split([2 * group, 2, 2], dim=1), first)

    exact, columns = joined.detach().double().requires_grad_(), torch.arange(length)
    query, key, value = exact.transpose(1, 2).split([2 * group, 2, 2], dim=1)
    scores = 0.2 * query @ key.repeat_interleave(group, 1).mT
    hidden = (columns > columns[:, None]) | (columns < first[:, None, :, None])
    expected = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value.repeat_interleave(group, 1)
    actual.backward(weights), expected.backward(weights.double())
    assert is_close(actual, expected, dtype)
    assert is_close(joined.grad, exact.grad, dtype)


def test_no_bit_crosses_a_boundary_or_comes_from_the_future_and_nan_is_not_hidden(dtype):
    torch.manual_seed(0)
    inputs, first = torch.randn(3, 1, 1, 200, 32).to(dtype), (torch.arange(200) >= 77)[None] * 77
    changed = inputs.clone()
    changed[..., :77, :] *= 1000
    changed[..., 150:, :] *= 1000
    assert attend(*changed, first)[..., 77:150, :].equal(attend(*inputs, first)[..., 77:150, :])
    changed[1, ..., 100, 0] = torch.nan
    assert attend(*changed, first)[..., 100:, :].isnan().all()


@settings(max_examples=15)
@given(real=st.integers(1, 70), padding=st.integers(0, 20), spread=st.sampled_from([1, 200]), shifts=st.booleans())
def test_cross_entropy_and_its_gradient(dtype, real, padding, spread, shifts):
    torch.manual_seed(real)
    logits, offsets = (spread * torch.randn(40, real + padding)).to(dtype), torch.randn(real) * shifts
    targets = torch.randint(real, (40,)).masked_fill(torch.rand(40) < 0.2, -100)
    exact = logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact[:, :real] + offsets, targets, reduction="sum")
    expected.backward()
    loss, gradient = cross_entropy.score_logits(logits, targets, real, None, offsets if shifts else None)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6, abs=1e-5)
    assert is_close(gradient, exact.grad, dtype)


def check_with_gradients(actual, reference, inputs, dtype):
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    result, expected = actual(*inputs), reference(*exact)
    weights = torch.randn_like(result)
    assert is_close(result, expected, dtype)
    gradients = torch.autograd.grad(result, inputs, weights), torch.autograd.grad(expected, exact, weights.double())
    assert all(is_close(*pair, dtype) for pair in zip(*gradients, strict=True))


@settings(max_examples=15)
@given(tokens=st.integers(1, 150), half=st.integers(2, 40), turned=st.floats(0.5, 1), rows_of_angles=st.integers(1, 2))
def test_norm_rotation_and_swiglu_with_their_gradients(dtype, tokens, half, turned, rows_of_angles):
    torch.manual_seed(tokens)
    x = torch.randn(2, tokens, 5, 2 * half).to(dtype).requires_grad_()[:, :, 1:4]  # a slice of one product's output
    gain = torch.randn(2 * half).to(dtype).requires_grad_()
    angles = 100 * torch.rand(rows_of_angles, tokens, 1, int(turned * half))
    pairs, functional = angles.shape[-1], torch.nn.functional

    def by_complex_numbers(x):
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * (1j * angles.double()).exp()
        return torch.cat((turned.real, turned.imag, x[..., 2 * pairs :]), -1)

    def plain_norm(x, gain=None):
        return functional.rms_norm(x, [2 * half], gain, 0.1)

    check_with_gradients(lambda x, gain: pointwise.rms_norm(x, gain, 0.1), plain_norm, [x, gain], dtype)
    check_with_gradients(lambda x: pointwise.rms_norm(x, None, 0.1), plain_norm, [x], dtype)
    check_with_gradients(lambda x: pointwise.rotate(x, angles.cos(), angles.sin()), by_complex_numbers, [x], dtype)
    check_with_gradients(pointwise.swiglu, lambda x: functional.silu(x[..., :half]) * x[..., half:], [x], dtype)


def test_the_result_does_not_depend_on_the_threads():
    inputs, results, before = torch.randn(3, 2, 3, 130, 32, requires_grad=True), [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        output = attend(*inputs, torch.zeros(1, 130, dtype=torch.int32))
        results.append(torch.autograd.grad(output, inputs, output.detach())[0])
    torch.set_num_threads(before)
    assert results[0].equal(results[1])


def test_a_model_with_windows_and_documents_gives_the_logits_of_eager_attention():
    model, ids = build_model(**SPEEDRUN_STYLE, num_key_value_heads=2), random_ids(2, 90)
    inputs = {"position_ids": torch.stack((torch.arange(90) % 70, torch.arange(90) % 4)), "use_cache": False}
    model.set_attn_implementation("eager")
    expected = model(ids, **inputs).logits
    model.set_attn_implementation(TILED)
    torch.testing.assert_close(model(ids, **inputs).logits, expected, atol=2e-5, rtol=1e-4)


def test_16k_tokens_need_no_mask_of_pairs():
    model, length = build_model(num_hidden_layers=1, num_attention_heads=1, sliding_window=512), 16_384
    model.set_attn_implementation(TILED)
    ids, positions = random_ids(1, length), torch.arange(length)[None] % 5000

    def step():
        model(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()

    assert largest_tensor_during(step) <= 64 * length


def test_without_a_compiler_a_run_says_so_and_follows_the_same_curve(tmp_path, shard, monkeypatch):
    settings = {"data__seq_len": 128, "budget__steps": 3}
    fast = run(toy(tmp_path / "fast", shard, **settings))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(library, "_library", library._library.__wrapped__)
    plain = run(toy(tmp_path / "plain", shard, **settings))
    assert TILED in (fast / "train.log").read_text()
    assert "could not be built" in (plain / "train.log").read_text()
    for key in ("loss", "grad_norm"):
        assert metrics(plain, key) == pytest.approx(metrics(fast, key), rel=1e-5)


def test_the_compile_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv(compile_cache.CACHE_VARIABLE, raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = compile_cache.compile_cache()
    assert folder.parent == tmp_path
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    with pytest.raises(InputError, match="Others can write"):
        compile_cache.compile_cache()
