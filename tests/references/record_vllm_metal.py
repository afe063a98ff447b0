"""Records the caches and the metadata that vllm-metal's own code makes, in vllm_metal.json.

It is not published as a package, so the tests read that file. To write it again:
python tests/references/record_vllm_metal.py PATH_OF_ITS_CHECKOUT
"""

import itertools
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import MagicMock

RECORD = Path(__file__).with_name("vllm_metal.json")
BLOCKS, HEADS, WINDOW = 24, 2, 20

# For each cache: its physical array, its group, its block size, its width and its window.
MODELS = {
    "plain": [(0, 0, 16, 64, -1), (1, 0, 16, 64, -1)],
    # A hybrid model's blocks are of a size that the kernel's table divides up.
    "large blocks": [(0, 0, 48, 64, -1)],
    # vLLM gives each group its own blocks, of one array that has another shape in each.
    "windowed": [(0, 0, 16, 32, WINDOW), (0, 1, 8, 64, -1), (1, 0, 16, 32, WINDOW)],
    "shared": [(0, 0, 16, 64, WINDOW), (1, 0, 16, 64, -1)],
}

# Each step's decoding and prefilling requests, by name with their new tokens. Several tokens in
# decoding are a speculative verification, which the last step keeps in one segment.
STEPS = [
    ({}, {"a": 35, "b": 5}),
    ({"b": 1}, {"a": 6, "c": 17}),
    ({"a": 1, "b": 3, "c": 1}, {}),
    ({"a": 3, "c": 1}, {}),
]


def record(specs):
    import mlx.core as mx
    from vllm_metal.attention import context
    from vllm_metal.attention.caches.kv_cache import MetalPagedKVCache
    from vllm_metal.attention.caches.mha_layout import MHAKVCacheLayout, MHALayerKVLayout
    from vllm_metal.attention.impls.sdpa import _kernel_metadata

    layers = [MHALayerKVLayout(a, g, block, HEADS, size, w) for a, g, block, size, w in specs]
    sizes = list({one.group_index: one.block_size for one in layers}.values())
    arrays = sorted({one.tensor_index for one in layers})
    sharing = [[i for i, one in enumerate(layers) if one.tensor_index == a] for a in arrays]
    layout = MHAKVCacheLayout(BLOCKS, (0,), tuple(layers), tuple(sizes), tuple(sharing))
    cache = MetalPagedKVCache.from_layout(layout, mx.float32)

    # vLLM keeps block 0 back. The others are dealt out in no order.
    free = (1 + 7 * i % (BLOCKS - 1) for i in itertools.count())
    lengths, tables, steps = defaultdict(int), defaultdict(lambda: [[] for _ in sizes]), []
    for number, (decoding, prefilling) in enumerate(STEPS, 1):
        requests = decoding | prefilling
        for name, new in requests.items():
            for table, size in zip(tables[name], sizes, strict=True):
                while len(table) * size < lengths[name] + new:
                    table.append(next(free))
        context.prepare_grouped(
            [(tables[name], lengths[name], new) for name, new in decoding.items()],
            [(tables[name], new, lengths[name]) for name, new in prefilling.items()],
            sizes,
            merge_verify_windows=number == len(STEPS),
        )
        step, groups = context.get_context(), []
        for index, group in enumerate(step.kv_groups):
            raw = group.slot_mapping, group.block_tables, group.block_size
            fields = vars(_kernel_metadata(step, index, *raw)).items()
            groups.append(
                {
                    k: [v.tolist(), str(v.dtype).split(".")[-1]]
                    for k, v in fields
                    if k != "block_size"
                }
                | {"block_size": dict(fields)["block_size"]}
            )
        steps.append(
            {"requests": requests, "offsets": step.offsets, "cu_seqlens": step.cu_seqlens}
            | {"groups": groups}
        )
        for name, new in requests.items():
            lengths[name] += new
    caches = [
        {
            "shape": cache.key_caches[index].shape,
            "array": one.tensor_index,
            "group": cache.group_index_for_layer(index),
            "window": cache.sliding_window_per_layer[index],
        }
        for index, one in enumerate(layers)
    ]
    return {"caches": caches, "steps": steps}


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    # These modules take only a logger and some types from vLLM.
    for name in ("vllm", "vllm.logger", "vllm.v1", "vllm.v1.kv_cache_interface"):
        sys.modules[name] = MagicMock()
    commit = subprocess.check_output(["git", "-C", sys.argv[1], "rev-parse", "HEAD"], text=True)
    records = {"commit": commit.strip()} | {name: record(one) for name, one in MODELS.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(one)}" for name, one in records.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
