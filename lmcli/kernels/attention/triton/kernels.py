"""The Triton kernels. A program holds one tile of the packed stream and walks the tiles it can see.

A row's range of keys, and a key's range of rows, is all they know of sequences, causality and windows.
Ranges are [rows, 2]: a start and an exclusive end, neither of which decreases from row to row.
A position bias adds `table` [heads, 2 reach + 1], and `own_keys` [queries], each row's own place among the keys.
Scores are in base 2. Each output has one writer, so there are no atomics and results repeat exactly.
"""

import triton
import triton.language as tl

# Tiles begin at multiples of this, so all kernels cut the dropout mask into the same squares.
ALIGNMENT = tl.constexpr(16)
PHILOX_ROUNDS = tl.constexpr(7)  # the fewest that pass BigCrush
LOG2_E = tl.constexpr(1.4426950408889634)

# Triton would otherwise compile again whenever one of these is 1 or a multiple of 16.
_kernel = triton.jit(do_not_specialize=["query_count", "key_count", "heads", "group", "threshold", "reach"])


@triton.jit
def _tile(head: tl.tensor, first: tl.tensor, stride: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Pointers [ROWS, SIZE] from row `first`. Only the offset within the tile is 32-bit."""
    within = tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, SIZE)[None, :]
    return head + first.to(tl.int64) * stride + within


@triton.jit
def _load(
    head: tl.tensor, first: tl.tensor, end: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers = _tile(head, first, stride, ROWS, SIZE)
    if MASKED:
        tile = tl.load(pointers, mask=(first + tl.arange(0, ROWS) < end)[:, None], other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _walk(ranges: tl.tensor, first: tl.tensor, last: tl.tensor, STEP: tl.constexpr) -> tuple:
    """The tiles that rows `first` to `last` see: where they begin and end, then how many come before
    the inner ones, are inner (wholly seen by every row), and are on the boundary."""
    begin = tl.load(ranges + 2 * first) // ALIGNMENT * ALIGNMENT
    end = tl.load(ranges + 2 * last + 1)
    before = (tl.load(ranges + 2 * last) - begin + STEP - 1) // STEP
    inner = tl.maximum((tl.load(ranges + 2 * first + 1) - begin) // STEP - before, 0)
    boundary = (end - begin + STEP - 1) // STEP - inner
    return begin, end, before, inner, boundary


@triton.jit
def _step(
    index: tl.tensor, begin: tl.tensor, before: tl.tensor, inner: tl.tensor,
    STEP: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where a walk's inner or boundary tile `index` begins. Boundary tiles lie on both sides."""
    skipped = tl.where(before <= index, inner, 0) if MASKED else before
    return begin + (skipped + index) * STEP


@triton.jit
def _within(first: tl.tensor, starts: tl.tensor, ends: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = (first + tl.arange(0, COLUMNS))[None, :]
    return (columns >= starts[:, None]) & (columns < ends[:, None])


@triton.jit
def _bias(table: tl.tensor, head: tl.tensor, distances: tl.tensor, reach: tl.tensor) -> tl.tensor:
    middle = table + head * (2 * reach + 1) + reach
    return tl.load(middle + tl.minimum(tl.maximum(distances, -reach), reach))


@triton.jit
def _kept(
    seed: tl.tensor, threshold: tl.tensor, head: tl.tensor, first_row: tl.tensor, first_column: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, KEYS_ARE_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The dropout mask [ROWS, COLUMNS], a function of the seed, head, query and key alone.

    One draw serves queries i and i + 8 with keys j and j + 8. In a tensor core's layout
    one thread holds those four, whichever way round the tile is.
    """
    zeros = tl.full((ROWS // 2, COLUMNS // 2), 0, tl.int32)
    rows = zeros + (first_row // 2 + tl.arange(0, ROWS // 2))[:, None]
    columns = zeros + (first_column // 2 + tl.arange(0, COLUMNS // 2))[None, :]
    if KEYS_ARE_ROWS:
        corner, below, right, across = tl.philox(seed, columns, rows, zeros + head, zeros, PHILOX_ROUNDS)
    else:
        corner, right, below, across = tl.philox(seed, rows, columns, zeros + head, zeros, PHILOX_ROUNDS)
    draws = tl.join(tl.join(corner, below), tl.join(right, across))
    draws = tl.reshape(draws, (ROWS // 16, 8, COLUMNS // 16, 8, 2, 2))
    draws = tl.reshape(tl.permute(draws, (0, 4, 1, 2, 5, 3)), (ROWS, COLUMNS))
    return draws.to(tl.int32, bitcast=True) >= threshold


@_kernel
def forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    key_ranges: tl.tensor, segments: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    query_count: tl.tensor, heads: tl.tensor, group: tl.tensor, scale: tl.tensor,
    seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    table: tl.tensor, own_keys: tl.tensor, reach: tl.tensor,
    SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, DROPOUT: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: query tiles of a segment, heads, segments. Writes `out` and `log_sums` [heads, queries]."""
    head = tl.program_id(1)
    segment_start = tl.load(segments + tl.program_id(2))
    segment_end = tl.load(segments + tl.program_id(2) + 1)
    first = segment_start // ALIGNMENT * ALIGNMENT + tl.program_id(0) * QUERIES
    if first >= segment_end:
        return
    rows = first + tl.arange(0, QUERIES)
    # A row outside the segment borrows its neighbour's keys, to stay finite, and is not stored.
    nearest = tl.minimum(tl.maximum(rows, segment_start), segment_end - 1)
    starts = tl.load(key_ranges + 2 * nearest)
    ends = tl.load(key_ranges + 2 * nearest + 1)
    last = tl.minimum(first + QUERIES, segment_end) - 1
    begin, end, before, inner, boundary = _walk(key_ranges, tl.maximum(first, segment_start), last, KEYS)

    queries = _load(q + head * SIZE, first, segment_end, q_stride, QUERIES, SIZE, True)
    k += head // group * SIZE
    v += head // group * SIZE
    if DROPOUT:
        seed_value = tl.load(seed)
    if table is not None:
        own = tl.load(own_keys + nearest)
    # Not minus infinity: a row may see nothing in its first tiles, and inf - inf is NaN.
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.full((QUERIES,), 0, tl.float32)
    mixed = tl.full((QUERIES, SIZE), 0, tl.float32)
    for MASKED in tl.static_range(2):
        for index in range(boundary if MASKED else inner):
            at = _step(index, begin, before, inner, KEYS, MASKED)
            keys = _load(k, at, end, k_stride, KEYS, SIZE, MASKED)
            scores = tl.dot(queries, tl.trans(keys))
            if table is not None:
                distances = (at + tl.arange(0, KEYS))[None, :] - own[:, None]
                scores += _bias(table, head, distances, reach) * (1 / scale)
            if MASKED:
                scores = tl.where(_within(at, starts, ends, KEYS), scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
            weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            peak = new_peak
            if DROPOUT:
                kept = _kept(seed_value, threshold, head, first, at, QUERIES, KEYS, False)
                weights = tl.where(kept, weights, 0.0)
            values = _load(v, at, end, v_stride, KEYS, SIZE, MASKED)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])

    mixed *= (keep_scale / total)[:, None]
    owned = rows == nearest
    pointers = _tile(out + head * SIZE, first, heads * SIZE, QUERIES, SIZE)
    tl.store(pointers, mixed.to(queries.dtype), mask=owned[:, None])
    tl.store(log_sums + head.to(tl.int64) * query_count + rows, peak + tl.log2(total), mask=owned)


@_kernel
def backward_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    out_grad: tl.tensor, q_grad: tl.tensor, baselines: tl.tensor, table_grads: tl.tensor,
    key_ranges: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, out_grad_stride: tl.tensor,
    query_count: tl.tensor, heads: tl.tensor, group: tl.tensor, scale: tl.tensor,
    seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    table: tl.tensor, own_keys: tl.tensor, reach: tl.tensor,
    SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, DROPOUT: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: query tiles, heads. Writes `q_grad`, and for `backward_keys` the `baselines`
    [heads, queries]: out . out_grad, which softmax's derivative takes from each weight's gradient.

    If the table learns, each row writes its own share of that gradient into the zeros of `table_grads`
    [heads, queries, 2 reach + 1]. A near distance is one key of the row, and the two ends sum all farther ones.
    """
    head = tl.program_id(1)
    first = tl.program_id(0) * QUERIES
    rows = first + tl.arange(0, QUERIES)
    nearest = tl.minimum(rows, query_count - 1)
    starts = tl.load(key_ranges + 2 * nearest)
    ends = tl.load(key_ranges + 2 * nearest + 1)
    last = tl.minimum(first + QUERIES, query_count) - 1
    begin, end, before, inner, boundary = _walk(key_ranges, first, last, KEYS)

    queries = _load(q + head * SIZE, first, query_count, q_stride, QUERIES, SIZE, True)
    grads = _load(out_grad + head * SIZE, first, query_count, out_grad_stride, QUERIES, SIZE, True)
    outputs = _load(out + head * SIZE, first, query_count, heads * SIZE, QUERIES, SIZE, True)
    baseline = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    tl.store(baselines + head.to(tl.int64) * query_count + rows, baseline, mask=rows < query_count)
    log_sum = tl.load(log_sums + head.to(tl.int64) * query_count + nearest)
    k += head // group * SIZE
    v += head // group * SIZE
    if DROPOUT:
        seed_value = tl.load(seed)
    if table is not None:
        own = tl.load(own_keys + nearest)
    if table_grads is not None:
        width = 2 * reach + 1
        table_grads += (head.to(tl.int64) * query_count + first) * width + reach
        middles = tl.arange(0, QUERIES) * width
        far_behind = tl.full((QUERIES,), 0, tl.float32)
        far_ahead = tl.full((QUERIES,), 0, tl.float32)
    query_grads = tl.full((QUERIES, SIZE), 0, tl.float32)
    for MASKED in tl.static_range(2):
        for index in range(boundary if MASKED else inner):
            at = _step(index, begin, before, inner, KEYS, MASKED)
            keys = _load(k, at, end, k_stride, KEYS, SIZE, MASKED)
            values = _load(v, at, end, v_stride, KEYS, SIZE, MASKED)
            scores = tl.dot(queries, tl.trans(keys)) * (scale * LOG2_E) - log_sum[:, None]
            if table is not None:
                distances = (at + tl.arange(0, KEYS))[None, :] - own[:, None]
                scores += _bias(table, head, distances, reach) * LOG2_E
            if MASKED:
                seen = _within(at, starts, ends, KEYS) & (rows < query_count)[:, None]
                scores = tl.where(seen, scores, float("-inf"))
            weight_grads = tl.dot(grads, tl.trans(values))
            if DROPOUT:
                kept = _kept(seed_value, threshold, head, first, at, QUERIES, KEYS, False)
                weight_grads = tl.where(kept, weight_grads * keep_scale, 0.0)
            score_grads = tl.exp2(scores) * (weight_grads - baseline[:, None])
            query_grads = tl.dot(score_grads.to(keys.dtype), keys, query_grads)
            if table_grads is not None:
                near = (distances > -reach) & (distances < reach) & (rows < query_count)[:, None]
                tl.store(table_grads + (middles[:, None] + distances), score_grads, mask=near)
                far_behind += tl.sum(tl.where(distances <= -reach, score_grads, 0.0), 1)
                far_ahead += tl.sum(tl.where(distances >= reach, score_grads, 0.0), 1)

    if table_grads is not None:
        tl.store(table_grads + (middles - reach), far_behind, mask=rows < query_count)
        tl.store(table_grads + (middles + reach), far_ahead, mask=rows < query_count)
    pointers = _tile(q_grad + head * SIZE, first, heads * SIZE, QUERIES, SIZE)
    tl.store(pointers, (query_grads * scale).to(queries.dtype), mask=(rows < query_count)[:, None])


@_kernel
def backward_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, log_sums: tl.tensor, baselines: tl.tensor,
    out_grad: tl.tensor, k_grad: tl.tensor, v_grad: tl.tensor,
    query_ranges: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, out_grad_stride: tl.tensor,
    query_count: tl.tensor, key_count: tl.tensor, heads: tl.tensor, group: tl.tensor, scale: tl.tensor,
    seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    table: tl.tensor, own_keys: tl.tensor, reach: tl.tensor,
    SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, DROPOUT: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: key tiles, key heads. Writes `k_grad` and `v_grad`. Scores here are [keys, queries]."""
    key_head = tl.program_id(1)
    first = tl.program_id(0) * KEYS
    rows = first + tl.arange(0, KEYS)
    starts = tl.load(query_ranges + 2 * rows, mask=rows < key_count, other=0)
    ends = tl.load(query_ranges + 2 * rows + 1, mask=rows < key_count, other=0)
    last = tl.minimum(first + KEYS, key_count) - 1
    begin, end, before, inner, boundary = _walk(query_ranges, first, last, QUERIES)

    keys = _load(k + key_head * SIZE, first, key_count, k_stride, KEYS, SIZE, True)
    values = _load(v + key_head * SIZE, first, key_count, v_stride, KEYS, SIZE, True)
    if DROPOUT:
        seed_value = tl.load(seed)
    key_grads = tl.full((KEYS, SIZE), 0, tl.float32)
    value_grads = tl.full((KEYS, SIZE), 0, tl.float32)
    for MASKED in tl.static_range(2):
        # One loop over the tiles of all the heads that share this key head, so one pipeline.
        tiles = boundary if MASKED else inner
        divisor = tl.maximum(tiles, 1)  # pipelining works out the first addresses even of an empty loop
        for index in range(tiles * group):
            head = key_head * group + index // divisor
            at = _step(index % divisor, begin, before, inner, QUERIES, MASKED)
            queries = _load(q + head * SIZE, at, end, q_stride, QUERIES, SIZE, MASKED)
            grads = _load(out_grad + head * SIZE, at, end, out_grad_stride, QUERIES, SIZE, MASKED)
            columns = at + tl.arange(0, QUERIES)
            if MASKED:
                columns = tl.minimum(columns, query_count - 1)
            log_sum = tl.load(log_sums + head.to(tl.int64) * query_count + columns)
            baseline = tl.load(baselines + head.to(tl.int64) * query_count + columns)
            scores = tl.dot(keys, tl.trans(queries)) * (scale * LOG2_E) - log_sum[None, :]
            if table is not None:
                distances = rows[:, None] - tl.load(own_keys + columns)[None, :]
                scores += _bias(table, head, distances, reach) * LOG2_E
            if MASKED:
                scores = tl.where(_within(at, starts, ends, QUERIES), scores, float("-inf"))
            weights = tl.exp2(scores)
            weight_grads = tl.dot(values, tl.trans(grads))
            kept_weights = weights
            if DROPOUT:
                kept = _kept(seed_value, threshold, head, first, at, KEYS, QUERIES, True)
                kept_weights = tl.where(kept, weights, 0.0)
                weight_grads = tl.where(kept, weight_grads * keep_scale, 0.0)
            value_grads = tl.dot(kept_weights.to(grads.dtype), grads, value_grads)
            score_grads = weights * (weight_grads - baseline[None, :])
            key_grads = tl.dot(score_grads.to(queries.dtype), queries, key_grads)

    stride = heads // group * SIZE
    owned = (rows < key_count)[:, None]
    key_pointers = _tile(k_grad + key_head * SIZE, first, stride, KEYS, SIZE)
    value_pointers = _tile(v_grad + key_head * SIZE, first, stride, KEYS, SIZE)
    tl.store(key_pointers, (key_grads * scale).to(keys.dtype), mask=owned)
    tl.store(value_pointers, (value_grads * keep_scale).to(keys.dtype), mask=owned)
