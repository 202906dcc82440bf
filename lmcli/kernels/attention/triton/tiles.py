"""The tile settings that the Triton kernels ship with."""

from typing import NamedTuple

HEAD_SIZES = (32, 64, 128)


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    backward_queries: Tile
    backward_keys: Tile


# By head size, whether there is dropout, and whether there is a position bias.
# Chosen so that no register spills, not yet by timing. Sides are powers of two from 16.
TILES = {
    (32, False, False): Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
    (32, True, False): Tiles(Tile(64, 32, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    (64, False, False): Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
    (64, True, False): Tiles(Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    (128, False, False): Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(16, 128, 8, 3)),
    (128, True, False): Tiles(Tile(128, 32, 8, 3), Tile(128, 16, 8, 3), Tile(16, 128, 8, 2)),
    (32, False, True): Tiles(Tile(64, 32, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    (32, True, True): Tiles(Tile(64, 32, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    (64, False, True): Tiles(Tile(64, 32, 4, 3), Tile(64, 16, 4, 3), Tile(32, 64, 4, 3)),
    (64, True, True): Tiles(Tile(64, 32, 4, 3), Tile(64, 16, 4, 3), Tile(32, 64, 4, 3)),
    (128, False, True): Tiles(Tile(128, 32, 8, 2), Tile(128, 16, 8, 2), Tile(16, 128, 8, 3)),
    (128, True, True): Tiles(Tile(128, 16, 8, 3), Tile(128, 16, 8, 2), Tile(16, 128, 8, 3)),
}
