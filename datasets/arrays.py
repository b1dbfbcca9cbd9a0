"""Build the benchmark's arrays, each of 1.5 GB. They are seeded, as the tables are."""

import os
from pathlib import Path

import numpy as np

_IMAGES, _BLOCK = 10_000, 100
_TIMES, _CHUNK = 1_440, 8


def images(root: Path, *, channel: int, times: int = 1) -> None:
    """RGB bytes in one `.npy` file. With `times`, the further rows are a hole, which is black."""
    root.mkdir(parents=True)
    shape = tuple(np.insert([224, 224], channel - 1, 3).tolist())
    array = np.lib.format.open_memmap(root / "x.npy", "w+", np.uint8, (times * _IMAGES, *shape))
    random = np.random.default_rng(1)
    block = random.normal([124, 116, 104], [58, 57, 57], (_BLOCK, 224, 224, 3))
    block = np.moveaxis(block.clip(0, 255).astype(np.uint8), 3, channel)
    for start in range(0, _IMAGES, _BLOCK):
        array[start : start + _BLOCK] = block + np.uint8(start // _BLOCK % 8)
    array.flush()


def grids(root: Path, *, channel: int, times: int = 1) -> None:
    """Float32 temperatures at four levels, in a Zarr store with its default compression.

    With `times`, the further chunks are hard links to the first ones.
    """
    import zarr

    cell = [("lat", 181), ("lon", 360)]
    cell.insert(channel - 1, ("level", 4))
    names, shape = zip(*cell, strict=True)
    array = zarr.create_group(root / "x.zarr").create_array(
        "x",
        shape=(times * _TIMES, *shape),
        chunks=(_CHUNK, *shape),
        dtype="f4",
        dimension_names=("time", *names),
        chunk_key_encoding={"name": "default", "separator": "."},
    )
    random, folder = np.random.default_rng(2), root / "x.zarr" / "x"
    means, spreads = np.float32([288, 277, 253, 221]), np.float32([15, 13, 11, 6])
    for number in range(chunks := _TIMES // _CHUNK):
        block = means + spreads * random.standard_normal((_CHUNK, 181, 360, 4), np.float32)
        block += np.float32(5 * np.sin(number / 7))  # No chunk is a fair sample.
        array[number * _CHUNK : (number + 1) * _CHUNK] = np.moveaxis(block, 3, channel)
        for again in range(number + chunks, times * chunks, chunks):
            os.link(folder / f"c.{number}.0.0.0", folder / f"c.{again}.0.0.0")
