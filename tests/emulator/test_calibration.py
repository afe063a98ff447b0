"""MLX's own shaders are known to run on Macs, so the emulator must accept them and be right."""

import os
import re
import struct

import numpy as np
import pytest

from emulator.build import HERE
from emulator.standalone import Library, scratch
from mlx_fused._tools.families.rope.oracle import RotarySpec, rotate
from mlx_fused._tools.verify import oracle
from mlx_fused._tools.verify.arrays import DTYPES, check_close, decode, encode
from toolchain import MLX_ROOT
from versions import skip_old_mlx

pytestmark = [
    pytest.mark.xdist_group("emulator-calibration"),
    skip_old_mlx("is not the one whose shaders calibrate the emulator"),
]

KERNELS = "mlx/backend/metal/kernels"
SIZE = 64  # Of a head.
# Allowed for arithmetic in float32, beside one rounding to the output's format.
FLOAT32 = 2.0**-19
ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def compile_with_mlx(source, folder, *options):
    # MLX wraps undocumented built-ins for bfloat. A kernel that called one would fail to load.
    text = (MLX_ROOT / "include" / KERNELS / "bf16_math.h").read_text()
    functions, modes = (set(re.findall(p, text)) for p in (r"__metal_\w+", r"__METAL_\w+_MATH__"))
    (folder / "intrinsics.h").write_text(
        "".join(f"template <typename T, typename... U> T {f}(T, U...);\n" for f in functions)
        + "".join(f"#define {mode} 0\n" for mode in modes)
    )
    include = ["-include", folder / "intrinsics.h", f"-isystem{MLX_ROOT / 'include'}"]
    return Library(source, folder, [*include, *options])


def from_mlx_source(name, folder):
    if not (source := os.environ.get("MLX_SOURCE")):
        pytest.skip(f"MLX's wheels lack {name}; set MLX_SOURCE to a checkout of MLX")
    (folder / "main.metal").write_text(f"#include <{KERNELS}/{name}>\n")
    return compile_with_mlx(folder / "main.metal", folder, f"-isystem{source}")


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    return compile_with_mlx(HERE / "shaders/calibration.metal", tmp_path_factory.mktemp("mlx"))


@pytest.fixture(scope="module")
def prompt(tmp_path_factory):
    source = HERE / "shaders/calibration_prompt.metal"
    return compile_with_mlx(source, tmp_path_factory.mktemp("mlx"))


@pytest.fixture(scope="module")
def rms_norm(tmp_path_factory):
    return from_mlx_source("rms_norm.metal", tmp_path_factory.mktemp("mlx"))


@pytest.fixture(scope="module")
def rope(tmp_path_factory):
    return from_mlx_source("rope.metal", tmp_path_factory.mktemp("mlx"))


class Format:
    """Makes and checks the bits of one element type."""

    def __init__(self, name):
        self.name, self.dtype = name, DTYPES[name]
        self.random = np.random.default_rng(0)

    def normal(self, *shape):
        """Bits, and their values."""
        bits = encode(self.random.normal(size=shape), self.dtype)
        return bits, decode(bits, self.dtype)

    def scratch(self, *shape):
        return scratch(shape, f"u{self.dtype.size}")

    def check(self, bits, exact, error):
        assert np.isfinite(exact).all()
        dtype = self.dtype if bits.itemsize == self.dtype.size else DTYPES["float32"]
        print(f"error {np.abs(decode(bits, dtype) - exact).max() / np.abs(exact).max():.1e}")
        check_close("the result", bits, dtype, exact, error)


@pytest.fixture(params=DTYPES)
def fmt(request):
    return Format(request.param)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(q, k, v, visible, sinks=None):
    """For [heads, tokens, size]. Also returns the sums of the terms' magnitudes."""
    k, v = (np.repeat(x, len(q) // len(k), 0) for x in (k, v))
    scores = np.where(visible, q @ k.transpose(0, 2, 1) / SIZE**0.5, -np.inf)
    sinks = np.full(len(q), -np.inf) if sinks is None else sinks
    column = np.broadcast_to(sinks[:, None, None], (*q.shape[:2], 1))
    weights = softmax(np.concatenate([scores, column], -1))[..., :-1]
    return weights @ v, weights @ np.abs(v)


def causal(queries, keys, window=0):
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (distance >= 0) & (distance < (window or keys))


def vector_constants(mask=False, sinks=False, window=0, blocks=0):
    flags = {20: mask, 21: False, 22: True, 23: mask, 24: False, 25: sinks}
    return flags | {26: np.int32(blocks), 27: np.int32(window)}


def strides_and_scale(keys):
    return [*map(np.uint64, (keys * SIZE, SIZE) * 2), np.float32(SIZE**-0.5)]


def test_lanes_hold_the_elements_that_mlx_expects(headers):
    out = scratch(64)
    headers.dispatch("layout", [out], 1, 32)
    assert np.array_equal(out, np.arange(64))


def test_product_of_mlx_tiles_matches_the_oracle(headers, fmt):
    (a, left), (b, right) = fmt.normal(16, 24), fmt.normal(24, 32)
    out, sums = scratch((16, 32), np.uint32), scratch(16, np.uint32)
    headers.dispatch(f"product_{fmt.name}", [a, b, out, sums], 1, 32)
    exact, error = left @ right, FLOAT32 * (np.abs(left) @ np.abs(right))
    fmt.check(out, exact, error)
    fmt.check(sums, exact.sum(1), error.sum(1))


def test_softmax_matches_the_oracle(headers, fmt):
    (bits, x), out = fmt.normal(3, 333), fmt.scratch(3, 333)
    headers.dispatch(f"softmax_{fmt.name}", [bits, out, np.int32(333)], 3, 96)
    fmt.check(out, softmax(x), FLOAT32 * softmax(x))


@pytest.mark.parametrize("extra", ["plain", "mask", "sinks", "window"])
def test_sdpa_vector_matches_the_oracle(headers, fmt, extra):
    heads, queries, keys, window = 4, 2, 77, 40 * (extra == "window")
    (q, k, v), values = zip(
        fmt.normal(heads, queries, SIZE), *(fmt.normal(2, keys, SIZE) for _ in "kv"), strict=True
    )
    out, visible, sinks = fmt.scratch(*q.shape), causal(queries, keys, window), None
    buffers = dict(enumerate([q, k, v, out, np.int32(2), np.int32(keys), *strides_and_scale(keys)]))
    if extra == "mask":
        mask = fmt.random.random((heads, queries, keys)) < 0.7
        buffers |= {11: mask} | dict(enumerate(np.int32(mask.strides[::-1]), 13))
        visible = visible & mask
    if extra == "sinks":
        buffers[16], sinks = fmt.normal(heads)
        buffers[17] = np.int32(heads)
    constants = vector_constants(extra == "mask", extra == "sinks", window)
    headers.dispatch(f"sdpa_vector_{fmt.name}", buffers, (heads, queries), 1024, constants)
    exact, magnitude = attention(*values, visible, sinks)
    fmt.check(out, exact, FLOAT32 * magnitude)


def test_sdpa_vector_in_two_passes_matches_the_oracle(headers, fmt):
    heads, queries, keys, blocks = 6, 2, 150, 32
    (q, k, v), values = zip(
        fmt.normal(heads, queries, SIZE), *(fmt.normal(2, keys, SIZE) for _ in "kv"), strict=True
    )
    parts, out = fmt.scratch(heads, queries, blocks, SIZE), fmt.scratch(*q.shape)
    sums, maxima = scratch(parts.shape[:3]), scratch(parts.shape[:3])
    buffers = dict(enumerate([q, k, v, parts, sums, maxima]))
    buffers |= dict(enumerate([np.int32(keys), *strides_and_scale(keys)], 7))
    constants = vector_constants(blocks=blocks)
    headers.dispatch(f"first_pass_{fmt.name}", buffers, (2, 1, blocks), (32, 3, queries), constants)
    buffers = [parts, sums, maxima, out, np.int32(blocks)]
    headers.dispatch(f"second_pass_{fmt.name}", buffers, (heads, queries), 1024, constants)
    exact, magnitude = attention(*values, causal(queries, keys))
    # The first pass rounds its parts to the format.
    fmt.check(out, exact, (FLOAT32 + ROUNDING[fmt.name]) * magnitude)


def test_attention_for_prompts_matches_the_oracle(prompt, fmt):
    heads, queries, keys = 4, 45, 70
    (q, k, v), values = zip(
        fmt.normal(heads, queries, SIZE), *(fmt.normal(2, keys, SIZE) for _ in "kv"), strict=True
    )
    out = fmt.scratch(*q.shape)
    blocks = (-(-queries // 32), -(-keys // 16), queries // 32, keys // 16, queries % 32, keys % 16)
    strides = [stride for x in (q, k, v, out) for stride in (x.size, x[0].size, SIZE)]
    sizes = (1, heads, SIZE, queries, keys, 2, SIZE**-0.5)
    packed = struct.pack("6if7i12q", *sizes, *blocks, keys - queries, *strides)
    flags = {200: False, 201: False, 300: False, 301: True, 302: False, 303: False}
    prompt.dispatch(
        f"attention_{fmt.name}",
        [q, k, v, out, np.frombuffer(packed, np.int64).copy()],
        (blocks[0], heads),
        (32, 4),
        flags | {304: np.int32(0)},
    )
    exact, magnitude = attention(*values, causal(queries, keys))
    fmt.check(out, exact, FLOAT32 * magnitude)


@pytest.mark.parametrize(
    ("kernel", "size", "threads"), [("rms", 333, 96), ("rms_looped", 4500, 1024)]
)
def test_rms_norm_matches_the_oracle(rms_norm, fmt, kernel, size, threads):
    (x, rows), (weight, weights) = fmt.normal(3, size), fmt.normal(size)
    out = fmt.scratch(3, size)
    buffers = [x, weight, out, np.float32(1e-5), np.uint32(size), np.uint32(1)]
    rms_norm.dispatch(f"{kernel}{fmt.name}", buffers, 3, threads)
    exact = oracle.rms_norm(rows, weights, 1e-5)
    # MLX rounds to the format before it multiplies by the weight.
    fmt.check(out, exact, (FLOAT32 + ROUNDING[fmt.name]) * np.abs(exact) + 2.0**-23)


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize("tokens", [1, 6])
def test_rope_matches_the_oracle(rope, fmt, tokens, traditional):
    heads, first = 6, 5
    (x, values), out = fmt.normal(heads, tokens, SIZE), fmt.scratch(heads, tokens, SIZE)
    strides = np.int64([tokens * SIZE, SIZE, 1])
    buffers = [
        x,
        out,
        np.int32(first),
        np.float32(1),
        strides,
        strides,
        np.int64(0),
        np.int32(heads),
    ]
    buffers = dict(enumerate(buffers)) | {10: np.float32(np.log2(10000))}
    constants = {1: True, 2: traditional, 3: False}
    if tokens == 1:
        rope.dispatch(f"rope_single_{fmt.name}", buffers, (2, 3), (16, 2), constants)
    else:
        rope.dispatch(f"rope_{fmt.name}", buffers, (2, 3, 2), (16, 2, 1), constants)
    rotation = RotarySpec(SIZE, traditional=traditional)
    exact, lengths = rotate(values.swapaxes(0, 1), first + np.arange(tokens), rotation)
    fmt.check(out.swapaxes(0, 1), exact, FLOAT32 * lengths)
