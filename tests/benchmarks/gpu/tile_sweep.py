"""Times each attention kernel at every tile setting, and prints the best as lines for its tiles.py.

Settings are compiled in parallel, into Triton's cache on disk, and then timed one by one. A winner spills no
register and fits the shared memory of every card that the tests compile for, and gives right answers here.
"""

import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import numpy as np
import torch

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.check import TOLERANCES, layout_error
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.layout import packed_layout
from lmcli.kernels.attention.timing import median_seconds, sentence_lengths
from lmcli.kernels.attention.triton.tiles import TILES, Tile, Tiles
from tests.gpu.bench import Skipped

# First heads of 64, then those with no position bias: nearly every model is so.
CASES = sorted(TILES, key=lambda case: (case[0] != 64, case[2]))
SECONDS_FOR_A_KERNEL = 30


def candidates(kernel):
    """A program holds 64 or 128 rows, as tensor cores want, and walks the other side in steps of any size."""
    for held, step, warps, stages in itertools.product((64, 128), (16, 32, 64, 128), (4, 8), (2, 3, 4)):
        if held >= 16 * warps:
            yield Tile(step, held, warps, stages) if kernel == "backward_keys" else Tile(held, step, warps, stages)


@contextmanager
def using(case, kernel, tile):
    with mock.patch.dict(TILES, {case: TILES[case]._replace(**{kernel: tile})}):
        yield


def fits(case, kernel, dtype, tile, capability):
    """In a worker process, which needs no GPU."""
    from tests.kernels.ahead_of_time import SHARED_BYTES, compile_launch, launches, spilled_bytes

    try:
        with using(case, kernel, tile):
            compiled = compile_launch(*launches(case[0], 0.1 * case[1], dtype, bias=case[2])[kernel], capability)
    except Exception:  # a setting that does not compile is not a candidate; the shipped one is timed regardless
        return False
    room = SHARED_BYTES.get(capability, min(SHARED_BYTES.values()))
    return compiled.metadata.shared <= room and not spilled_bytes(compiled)


def workloads(bench):
    """Lengths, and whether causal. They are large, so that a launch takes less time than its kernel."""
    if not bench.on_gpu:
        return [(np.array([20, 9]), False)]
    return [(np.full(128, 512), False), (np.full(64, 1024), True), (sentence_lengths(4096), False)]


def timer(bench, case, kernel, lengths, causal):
    """A function from a tile to the seconds of this one kernel."""
    from lmcli.kernels.attention.triton import launch as triton_launch

    (size, dropout, biased), device = case, bench.device
    kind = "distance" if biased else None
    layout = packed_layout(np.cumsum([0, *lengths]), causal=causal, bias=kind, device=device, backend="triton")
    fused = torch.randn(layout.key_count, 3, 768 // size if bench.on_gpu else 1, size, device=device, dtype=bench.dtype)
    bias = PositionBias(torch.randn(fused.shape[2], 257, device=device, requires_grad=True)) if biased else None
    with mock.patch.object(triton_launch, "launch", wraps=triton_launch.launch) as launch:
        out = attention(
            *fused.requires_grad_().unbind(1), layout, 0.1 * dropout, torch.tensor([1], device=device), bias=bias
        )
        torch.autograd.grad(out, fused, torch.randn_like(out))
    call = launch.call_args_list[Tiles._fields.index(kernel)]
    function, grid, _, *arguments = call.args

    def seconds(tile):
        programs = -(-layout.key_count // (tile.keys if kernel == "backward_keys" else tile.queries))
        again = partial(triton_launch.launch, function, (programs, *grid[1:]), tile, *arguments, **call.kwargs)
        return median_seconds(again, device)

    return seconds


def is_right(bench, case, kernel, tile):
    offsets = np.cumsum([0, 3, 1, 65, 700, 17] if bench.on_gpu else [0, 3, 40])
    kind = "distance" if case[2] else None
    layouts = (
        packed_layout(offsets, causal=causal, bias=kind, device=bench.device, backend="triton")
        for causal in (False, True)
    )
    with using(case, kernel, tile):
        errors = [
            layout_error(layout, bench.device, bench.dtype, case[0], 0.25 * case[1], bias=kind) for layout in layouts
        ]
    return max(errors) < TOLERANCES[bench.dtype]


def best_tile(bench, pool, case, kernel):
    from tests.kernels.ahead_of_time import SHARED_BYTES

    shipped, fitting = getattr(TILES[case], kernel), partial(fits, case, kernel, bench.dtype)
    major, minor = torch.cuda.get_device_capability(bench.device) if bench.on_gpu else (9, 0)
    tiles = [tile for tile in candidates(kernel) if tile != shipped][: None if bench.on_gpu else 1]
    tiles = [shipped, *itertools.compress(tiles, pool.map(fitting, tiles, [10 * major + minor] * len(tiles)))]
    assert len(tiles) > 1 or not bench.on_gpu, f"no other setting of {kernel} compiled and fitted, so none was timed"
    timers = [timer(bench, case, kernel, *workload) for workload in workloads(bench)]
    seconds = {tile: [time_of(tile) for time_of in timers] for tile in tiles}
    ranking = sorted(tiles, key=lambda tile: statistics.geometric_mean(seconds[tile]))

    @cache
    def is_portable(tile):
        return tile == shipped or all(pool.map(fitting, [tile] * len(SHARED_BYTES), SHARED_BYTES))

    best = next(tile for tile in ranking if is_portable(tile))
    print(f"      {kernel}, {len(tiles)} settings that fit; ms at 512, at 1,024 causal, on short texts")
    for role, tile in (("shipped", shipped), ("fastest here", ranking[0]), ("fastest that fits every card", best)):
        print(f"        {tuple(tile)!s:18}{''.join(f'{value * 1000:9.3f}' for value in seconds[tile])}  {role}")
    assert is_right(bench, case, kernel, best), f"{kernel} is wrong with {best}"
    return best


def table(found):
    def line(case, tiles):
        note = "" if case in found else "  # not swept"
        return f"    {case}: Tiles({', '.join(f'Tile{tuple(tile)}' for tile in tiles)}),{note}"

    return "\n".join(["for triton/tiles.py", "TILES = {", *map(line, TILES, (TILES | found).values()), "}"])


def sweep(bench):
    if bench.on_gpu and (not bench.is_ampere or bench.dtype == torch.float32):
        raise Skipped("the Triton kernels need compute capability 8.0, and bf16 or fp16")
    found, workers = {}, min(16, os.cpu_count() or 1) if bench.on_gpu else 1

    def sweep_case(case):
        if bench.seconds_left < len(Tiles._fields) * SECONDS_FOR_A_KERNEL:
            raise Skipped("too little time is left; --seconds gives more")
        found[case] = Tiles(*(best_tile(bench, pool, case, kernel) for kernel in Tiles._fields))
        return ", ".join(f"Tile{tuple(tile)}" for tile in found[case])

    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for case in CASES if bench.on_gpu else CASES[:1]:
            yield (
                f"tiles for heads of {case[0]}{', with dropout' * case[1]}{', with a bias' * case[2]}",
                partial(sweep_case, case),
            )
    yield "the table", partial(table, found)
