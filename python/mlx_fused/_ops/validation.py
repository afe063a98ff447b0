"""What ``validate=True`` checks. Shapes are checked by then, and nothing is written."""

from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx

from .._extension import ext
from .rotary import Rotary, table_length
from .types import Pool


def _refuse(op: str, text: str) -> NoReturn:
    raise ValueError(f"[{op}] {text}.")


def _values(op: str, indices: mx.array) -> Any:
    if ext.is_tracing():
        _refuse(
            op,
            "validate=True evaluates the index arrays, so it cannot be used inside a transform "
            "such as mx.compile; validate outside it",
        )
    return indices.tolist()


def _blocks(pool: Pool, layout: str) -> tuple[int, int]:
    """The number of blocks and their size."""
    shape = (pool if isinstance(pool, mx.array) else pool[0]).shape
    return shape[0], 1 if len(shape) == 3 else shape[2 if layout == "HND" else 1]


def _check_position(op: str, token: int, position: int, length: int | None) -> None:
    if length is not None and not 0 <= position < length:
        _refuse(
            op,
            f"positions must lie within the cos/sin table of {length} rows, "
            f"but token {token} has position {position}",
        )


def _claim(op: str, owners: dict[int, int], token: int, slot: int) -> None:
    owner = owners.setdefault(slot, token)
    if owner != token:
        _refuse(
            op,
            f"slots must not be repeated, but token {token} has slot {slot}, as token {owner} has",
        )


def listed_tokens(
    positions: mx.array, slots: mx.array, pool: Pool, layout: str, rotary: Rotary | None
) -> None:
    op = "rope_pool_fused"
    blocks, block_size = _blocks(pool, layout)
    owners: dict[int, int] = {}
    for token, slot in enumerate(_values(op, slots)):
        if slot >= blocks * block_size:
            _refuse(
                op,
                f"slots must be below the pool's size of {blocks * block_size}, "
                f"but token {token} has slot {slot}",
            )
        if slot >= 0:
            _claim(op, owners, token, slot)
    if (length := table_length(rotary)) is not None:
        for token, position in enumerate(_values(op, positions)):
            _check_position(op, token, position, length)


def _check_boundaries(op: str, starts: list[int], tokens: int, of: str) -> None:
    """Rows outside every sequence are padding, and no mistake."""
    for index, start in enumerate(starts):
        if index > 0 and start < starts[index - 1]:
            _refuse(
                op,
                f"cu_seqlens must not fall, but cu_seqlens[{index}] is {start}, "
                f"after {starts[index - 1]}, at the end of sequence {index - 1}",
            )
        if not 0 <= start <= tokens:
            _refuse(
                op,
                f"cu_seqlens must lie between 0 and the {tokens} tokens of {of}, "
                f"but cu_seqlens[{index}] is {start}, "
                + (
                    f"at the end of sequence {index - 1}" if index else "at the start of sequence 0"
                ),
            )


def ragged_batch(
    tokens: int,
    seqlens: mx.array,
    cu_seqlens: mx.array,
    block_table: mx.array | None,
    cache: Pool,
    layout: str,
    rotary: Rotary | None,
) -> None:
    op = "append_kv"
    blocks, block_size = _blocks(cache, layout)
    starts = _values(op, cu_seqlens)
    _check_boundaries(op, starts, tokens, "k")
    table = None if block_table is None else _values(op, block_table)
    length = table_length(rotary)
    owners: dict[int, int] = {}
    for sequence, held in enumerate(_values(op, seqlens)):
        own_blocks = [sequence] if table is None else table[sequence]
        room = len(own_blocks) * block_size
        for position, token in enumerate(range(starts[sequence], starts[sequence + 1]), held):
            who = f"token {token}, at position {position} of sequence {sequence},"
            if not 0 <= position < room:
                where = "k_cache" if table is None else "block_table"
                _refuse(op, f"{where} has room for {room} tokens a sequence, but {who} is outside")
            block = own_blocks[position // block_size]
            if not 0 <= block < blocks:
                _refuse(
                    op,
                    f"block_table must name one of the cache's {blocks} blocks, "
                    f"but {who} has block {block}",
                )
            _claim(op, owners, token, block * block_size + position % block_size)
            _check_position(op, token, position, length)


def attended_keys(
    tokens: int,
    kv_lens: mx.array,
    cu_seqlens: mx.array | None,
    kv_starts: mx.array | None,
    block_table: mx.array | None,
    window_size: int | None,
    pool: Pool,
    layout: str,
) -> None:
    op = "paged_attention"
    blocks, block_size = _blocks(pool, layout)
    lengths = _values(op, kv_lens)
    rows = list(range(tokens + 1)) if cu_seqlens is None else _values(op, cu_seqlens)
    _check_boundaries(op, rows, tokens, "q")
    starts = [0] * len(lengths) if kv_starts is None else _values(op, kv_starts)
    table = None if block_table is None else _values(op, block_table)
    where = "k_pool" if table is None else "block_table"
    for sequence, length in enumerate(lengths):
        own_blocks = [sequence] if table is None else table[sequence]
        room = len(own_blocks) * block_size
        if length < 0:
            _refuse(op, f"kv_lens must not be negative, but sequence {sequence} has {length}")
        if length > room:
            _refuse(
                op,
                f"kv_lens must be at most the {room} keys that {where} has room for, "
                f"but sequence {sequence} has {length}",
            )
        queries = rows[sequence + 1] - rows[sequence]
        behind_window = 0 if window_size is None else length - queries + 1 - int(window_size)
        first = max(0, starts[sequence], behind_window)
        if queries == 0 or first >= length:
            continue
        for column in range(first // block_size, (length - 1) // block_size + 1):
            if not 0 <= own_blocks[column] < blocks:
                _refuse(
                    op,
                    f"{where} must give each visible key one of the pool's {blocks} blocks, but "
                    f"key {max(first, column * block_size)} of sequence {sequence} "
                    f"has block {own_blocks[column]}",
                )


def copied_blocks(pools: Sequence[Pool], sources: mx.array, targets: mx.array) -> None:
    """A pair with a negative index is padding, and no mistake."""
    op = "copy_blocks"
    pairs = enumerate(zip(_values(op, sources), _values(op, targets), strict=True))
    copies = {index: pair for index, pair in pairs if min(pair) >= 0}
    sizes = [(pool if isinstance(pool, mx.array) else pool[0]).shape[0] for pool in pools]
    fewest = min(sizes, default=None)
    readers = {source: index for index, (source, _) in copies.items()}
    writers: dict[int, int] = {}
    for index, (source, target) in copies.items():
        for name, block in (("sources", source), ("targets", target)):
            if fewest is not None and block >= fewest:
                _refuse(
                    op,
                    f"{name} must be below the {fewest} blocks of pools[{sizes.index(fewest)}], "
                    f"but {name}[{index}] is {block}",
                )
        if (writer := writers.setdefault(target, index)) != index:
            _refuse(
                op,
                f"targets must not be repeated, but targets[{index}] is {target}, "
                f"as targets[{writer}] is",
            )
        if target in readers:
            _refuse(
                op,
                f"targets must not also be sources, but targets[{index}] is {target}, "
                f"as sources[{readers[target]}] is",
            )
