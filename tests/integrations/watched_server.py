"""Runs the server of a package, and answers each line of its input with the state of its pools."""

import gc
import json
import runpy
import socketserver
import sys
import threading

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import LRUPromptCache

from mlx_fused._integrations.mlx_lm.paged.store import Store


def the(cls):
    (only,) = (x for x in gc.get_objects() if type(x) is cls)
    return only


def state():
    store, prompts = the(Store), the(LRUPromptCache)
    keys = [key for queue in prompts._lru._lrus.values() for key in queue]
    batches = [prompts._trie.get(*key).prompt_cache[0]._batch for key in keys]
    cached = [block for batch in batches for block in batch.sequences[0].row.blocks]
    with store.lock:
        pools = [x for _, x in tree_flatten(list(store.pools.layers.values()))]
        return {
            "used": store.blocks_in_use(),
            "cached": len(set(cached)),
            "cached if not shared": len(cached),
            "capacity": store.pools.capacity,
            "arrays in pools": len(pools),
            "other bytes": mx.get_active_memory() - sum(x.nbytes for x in pools),
        }


def answer():
    for _ in sys.stdin:
        print(json.dumps(state()), flush=True)


if __name__ == "__main__":
    # With the usual 5, the kernel may reset some of 16 clients that connect at once.
    socketserver.TCPServer.request_queue_size = 64
    threading.Thread(target=answer, daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
