"""Triton kernels for what torch's lack: keys read in place through slots, and soft caps.

All states are contiguous, [tokens or slots, heads, SIZE], and WIDTH is SIZE as a power of two. A
program takes M queries and N keys at a time. An *item* is a row of five numbers that the host has
planned for one program, and the grid's second axis is the head.
"""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def _offsets(rows: tensor, is_real: tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """Where the numbers of these heads' states lie, and which of them exist."""
    columns = tl.arange(0, WIDTH)[None, :]
    return rows.to(tl.int64)[:, None] * SIZE + columns, is_real[:, None] & (columns < SIZE)


@triton.jit
def _item(items: tensor) -> tuple:
    own = items + tl.program_id(0) * 5
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)


@triton.jit
def _scores(left: tensor, right: tensor, scale: tensor, CAP: tl.constexpr) -> tensor:
    scores = tl.dot(left, tl.trans(right), input_precision="ieee") * scale
    if CAP > 0:
        scores = CAP - 2 * CAP / (1 + tl.exp(tl.minimum(scores * (2 / CAP), 80.0)))  # tanh
    return scores


@triton.jit
def _score_gradients(
    scores: tensor, probs: tensor, d_probs: tensor, delta: tensor, scale: tensor, CAP: tl.constexpr
) -> tensor:
    """With respect to the products of queries and keys."""
    grads = probs * (d_probs - delta) * scale
    if CAP > 0:
        grads *= 1 - (scores / CAP) * (scores / CAP)
    return grads


@triton.jit
def _attend(
    query: tensor, positions: tensor, keys: tensor, values: tensor, path: tensor, start: tensor,
    end: tensor, key_heads: tensor, scale: tensor, window: tensor, CAP: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> tuple:  # fmt: skip
    """The output and log-sum-exp over a path's keys from `start` to `end`, by online softmax."""
    most = tl.full([M], -1e30, tl.float32)  # finite, for a query that sees none of these keys
    mass = tl.full([M], 0, tl.float32)
    mixed = tl.full([M, WIDTH], 0, tl.float32)
    for first in range(start, end, N):
        at = first + tl.arange(0, N)
        slots = tl.load(path + at, mask=at < end, other=0)
        where, exists = _offsets(slots * key_heads, at < end, SIZE, WIDTH)
        scores = _scores(query, tl.load(keys + where, mask=exists, other=0.0), scale, CAP)
        distance = positions[:, None] - at[None, :]
        visible = (distance >= 0) & (distance < window) & (at < end)[None, :]
        scores = tl.where(visible, scores, float("-inf"))
        high = tl.maximum(most, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - high[:, None]), tl.exp(most - high)
        value = tl.load(values + where, mask=exists, other=0.0)
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * shrink[:, None], input_precision="ieee"
        )
        most, mass = high, mass * shrink + tl.sum(weights, 1)
    mass = tl.maximum(mass, 1e-30)
    return mixed / mass[:, None], most + tl.log(mass)


@triton.jit(do_not_specialize=["key_heads", "window"])
def tree_forward(
    queries: tensor, keys: tensor, values: tensor, outputs: tensor, lse: tensor, paths: tensor,
    items: tensor, key_heads: tensor, scale: tensor, window: tensor, GROUP: tl.constexpr,
    CAP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """An item has a run's path, length, first position and first token, and M positions' first."""
    path, length, begin, token, first = _item(items)
    head = tl.program_id(1)
    positions = first + tl.arange(0, M)
    rows = (token + positions - begin) * (key_heads * GROUP) + head
    where, exists = _offsets(rows, positions < length, SIZE, WIDTH)
    output, total = _attend(
        tl.load(queries + where, mask=exists, other=0.0), positions,
        keys + head // GROUP * SIZE, values + head // GROUP * SIZE, paths + path,
        tl.maximum(first - window + 1, 0), tl.minimum(first + M, length),
        key_heads, scale, window, CAP, SIZE, WIDTH, M, N,
    )  # fmt: skip
    tl.store(outputs + where, output.to(outputs.dtype.element_ty), mask=exists)
    tl.store(lse + rows, total, mask=positions < length)


@triton.jit(do_not_specialize=["key_heads", "window"])
def tree_query_gradient(
    queries: tensor, keys: tensor, values: tensor, outputs: tensor, lse: tensor, grads: tensor,
    deltas: tensor, d_queries: tensor, paths: tensor, items: tensor, key_heads: tensor,
    scale: tensor, window: tensor, GROUP: tl.constexpr, CAP: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Items as in `tree_forward`. It also stores each output's product with its gradient."""
    path, length, begin, token, first = _item(items)
    head = tl.program_id(1)
    positions = first + tl.arange(0, M)
    is_real = positions < length
    rows = (token + positions - begin) * (key_heads * GROUP) + head
    own, has = _offsets(rows, is_real, SIZE, WIDTH)
    query = tl.load(queries + own, mask=has, other=0.0)
    grad = tl.load(grads + own, mask=has, other=0.0)
    output = tl.load(outputs + own, mask=has, other=0.0)
    delta = tl.sum(grad.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(deltas + rows, delta, mask=is_real)
    total = tl.load(lse + rows, mask=is_real, other=0.0)
    d_query = tl.full([M, WIDTH], 0, tl.float32)
    end = tl.minimum(first + M, length)
    for start in range(tl.maximum(first - window + 1, 0), end, N):
        at = start + tl.arange(0, N)
        slots = tl.load(paths + path + at, mask=at < end, other=0)
        where, exists = _offsets(slots * key_heads + head // GROUP, at < end, SIZE, WIDTH)
        key = tl.load(keys + where, mask=exists, other=0.0)
        value = tl.load(values + where, mask=exists, other=0.0)
        scores = _scores(query, key, scale, CAP)
        distance = positions[:, None] - at[None, :]
        visible = (distance >= 0) & (distance < window)
        probs = tl.exp(tl.where(visible, scores - total[:, None], float("-inf")))
        d_probs = tl.dot(grad, tl.trans(value), input_precision="ieee")
        d_scores = _score_gradients(scores, probs, d_probs, delta[:, None], scale, CAP)
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query, input_precision="ieee")
    tl.store(d_queries + own, d_query.to(d_queries.dtype.element_ty), mask=has)


@triton.jit(do_not_specialize=["key_heads", "window"])
def tree_key_gradient(
    queries: tensor, keys: tensor, values: tensor, lse: tensor, grads: tensor, deltas: tensor,
    d_keys: tensor, d_values: tensor, paths: tensor, items: tensor, key_heads: tensor,
    scale: tensor, window: tensor, GROUP: tl.constexpr, CAP: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a run with the first of N keys, to whose float32 gradients it adds its part."""
    path, length, begin, token, first = _item(items)
    head = tl.program_id(1)
    at = first + tl.arange(0, N)
    slots = tl.load(paths + path + at, mask=at < length, other=0)
    own, has = _offsets(slots * key_heads + head, at < length, SIZE, WIDTH)
    key = tl.load(keys + own, mask=has, other=0.0)
    value = tl.load(values + own, mask=has, other=0.0)
    d_key = tl.full([N, WIDTH], 0, tl.float32)
    d_value = tl.full([N, WIDTH], 0, tl.float32)
    for member in range(GROUP):
        for start in range(tl.maximum(first, begin), tl.minimum(first + N - 1 + window, length), M):
            positions = start + tl.arange(0, M)
            is_real = positions < length
            rows = ((token + positions - begin) * key_heads + head) * GROUP + member
            where, exists = _offsets(rows, is_real, SIZE, WIDTH)
            query = tl.load(queries + where, mask=exists, other=0.0)
            grad = tl.load(grads + where, mask=exists, other=0.0)
            total = tl.load(lse + rows, mask=is_real, other=0.0)
            delta = tl.load(deltas + rows, mask=is_real, other=0.0)
            scores = _scores(key, query, scale, CAP)
            distance = positions[None, :] - at[:, None]
            visible = (distance >= 0) & (distance < window)
            probs = tl.exp(tl.where(visible, scores - total[None, :], float("-inf")))
            d_value = tl.dot(probs.to(grad.dtype), grad, d_value, input_precision="ieee")
            d_probs = tl.dot(value, tl.trans(grad), input_precision="ieee")
            d_scores = _score_gradients(scores, probs, d_probs, delta[None, :], scale, CAP)
            d_key = tl.dot(d_scores.to(query.dtype), query, d_key, input_precision="ieee")
    tl.atomic_add(d_keys + own, d_key, mask=has, sem="relaxed")
    tl.atomic_add(d_values + own, d_value, mask=has, sem="relaxed")


@triton.jit(do_not_specialize=["key_heads", "window"])
def decode_part(
    queries: tensor, keys: tensor, values: tensor, parts: tensor, lse: tensor, table: tensor,
    table_width: tensor, rows: tensor, items: tensor, key_heads: tensor, scale: tensor,
    window: tensor, GROUP: tl.constexpr, CAP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """An item has some neighbouring rows, a range of keys that they share, and that part's number.

    Each of `rows` has its row of the table, its position, its first part and the end of its parts.
    """
    first, count, start, end, part = _item(items)
    if count > 0:
        head = tl.program_id(1)
        members = tl.arange(0, M)
        row, is_real = first + members // GROUP, members < count * GROUP
        heads = head * GROUP + members % GROUP
        positions = tl.load(rows + row * 4 + 1, mask=is_real, other=2**30)
        where, exists = _offsets(row * (key_heads * GROUP) + heads, is_real, SIZE, WIDTH)
        output, total = _attend(
            tl.load(queries + where, mask=exists, other=0.0), positions,
            keys + head * SIZE, values + head * SIZE,
            table + tl.load(rows + first * 4).to(tl.int64) * table_width,
            tl.maximum(tl.min(positions, 0) - window + 1, start), end,
            key_heads, scale, window, CAP, SIZE, WIDTH, M, N,
        )  # fmt: skip
        own = tl.load(rows + row * 4 + 2, mask=is_real, other=0) + part
        own = own * (key_heads * GROUP) + heads
        where, exists = _offsets(own, is_real, SIZE, WIDTH)
        tl.store(parts + where, output, mask=exists)
        tl.store(lse + own, total, mask=is_real)


@triton.jit
def decode_merge(
    parts: tensor, lse: tensor, outputs: tensor, rows: tensor, sinks: tensor,
    HAS_SINKS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh a row's parts by their log-sum-exp. A row of padding has none, and gets zeros."""
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    end = tl.load(rows + row * 4 + 3)
    most = tl.full([N], -1e30, tl.float32)
    mass = tl.full([N], 0, tl.float32)
    mixed = tl.full([N, WIDTH], 0, tl.float32)
    for first in range(tl.load(rows + row * 4 + 2), end, N):
        at = first + tl.arange(0, N)
        totals = tl.load(lse + at * heads + head, mask=at < end, other=float("-inf"))
        where, exists = _offsets(at * heads + head, at < end, SIZE, WIDTH)
        high = tl.maximum(most, totals)
        weights, shrink = tl.exp(totals - high), tl.exp(most - high)
        part = tl.load(parts + where, mask=exists, other=0.0)
        mixed = mixed * shrink[:, None] + part * weights[:, None]
        most, mass = high, mass * shrink + weights
    top = tl.max(most, 0)
    shrink = tl.exp(most - top)
    total = tl.sum(mass * shrink, 0)
    if HAS_SINKS:
        total += tl.exp(tl.minimum(tl.load(sinks + head) - top, 80.0))
    output = tl.sum(mixed * shrink[:, None], 0) / tl.maximum(total, 1e-30)
    columns = tl.arange(0, WIDTH)
    own = outputs + (row * heads + head) * SIZE + columns
    tl.store(own, output.to(outputs.dtype.element_ty), mask=columns < SIZE)
