"""Reference-counted prefetch: each block is cached once, until its last cell is built."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import TypeVar

import numpy as np

from ..core.progress import Progress
from ..geometry.cells import list_cells_in_box
from ..geometry.geodesy import LONLAT, buffer_bounds, get_transform
from ..storage.http import MAX_CONNECTIONS, HttpClient, resolve_future
from .band_file import HEADER_BYTES, Asset, BandFile
from .block_cache import BlockCache, get_stored_bytes
from .block_sampling import BlockLayout
from .cell_composite import Block, CellPlan, fetch_blocks

_MAX_CACHED_HEADERS = 4000
"""More than a row of cells uses."""
_MARGIN_M = 120
"""A cell reads pixels up to this far outside itself."""
Result = TypeVar("Result")


class OverBudgetError(Exception):
    """The blocks of a cell exceed the remaining download budget."""


@dataclass
class _CacheEntry:
    ready: Future[None]
    bytes: int
    cell_indices: set[int]
    """The unfinished cells that may need the block."""


def wait_for_results(futures: Sequence[Future[Result]], progress: Progress) -> list[Result]:
    """Return the results of all `futures`, or raise the first failure immediately."""
    while True:
        done, pending = wait(futures, 0.1, FIRST_EXCEPTION)
        progress.check_cancelled()
        for future in done:
            future.result()
        if not pending:
            return [future.result() for future in futures]


class BlockPrefetcher:
    """Fetches and evicts blocks. A cell is identified by its index in `cells`."""

    def __init__(
        self,
        cells: Sequence[CellPlan],
        cache: BlockCache,
        client: HttpClient,
        cluster: Executor | None,
        max_bytes: float,
    ) -> None:
        self._cache = cache
        self._client = client
        self._cluster = cluster
        self._bytes_left = max_bytes
        self._pool = ThreadPoolExecutor(MAX_CONNECTIONS, "earthpv-fetch")
        self._lock = Lock()
        self._files: OrderedDict[Asset, Future[BandFile]] = OrderedDict()
        self._entries: dict[str, _CacheEntry] = {}
        self._inherited, self._capacity_bytes = cache.open()
        self._pending_cells = {cell.key: cell_index for cell_index, cell in enumerate(cells)}
        self._cells = cells
        self._scene_ids = [{scene.id for scene in cell.scenes} for cell in cells]
        self._in_use: dict[int, set[str]] = {}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._client.session.close()

    def open_files(self, assets: Sequence[Asset]) -> list[BandFile]:
        with self._lock:
            for asset in assets:
                if asset not in self._files or _has_failed(self._files[asset]):
                    self._files[asset] = self._pool.submit(BandFile.open, self._client, asset)
                    self._bytes_left -= HEADER_BYTES * asset.is_remote
                self._files.move_to_end(asset)
            futures = [self._files[asset] for asset in assets]
            while len(self._files) > _MAX_CACHED_HEADERS:
                self._files.popitem(last=False)
        return wait_for_results(futures, self._client.progress)

    def acquire_blocks(self, cell_index: int, blocks: Sequence[Block]) -> None:
        """Wait until `blocks` are cached. They stay until the cell is released."""
        with self._lock:
            new = {block.name: block for block in blocks if not self._is_requested(block.name)}
            missing = [block for name, block in new.items() if name not in self._inherited]
            cost = sum(block.file.get_download_bytes(block.index) for block in missing)
            if cost > max(self._bytes_left, 0):
                raise OverBudgetError
            self._bytes_left -= cost
            for name, block in new.items():
                cell_indices = self._find_dependent_cells(block, cell_index)
                self._entries[name] = _CacheEntry(
                    Future(), get_stored_bytes(block.shape), cell_indices
                )
            inherited = {name for name in new if self._inherited.pop(name, None) is not None}
            self._in_use.setdefault(cell_index, set()).update(block.name for block in blocks)
            ready = {block.name: self._entries[block.name].ready for block in blocks}
        to_fetch = []
        for name, block in new.items():
            if name in inherited and self._cache.is_intact(name, block.shape):
                ready[name].set_result(None)
            else:
                to_fetch.append((block, ready[name]))
        if self._cluster and to_fetch:
            self._fetch_on_cluster(self._cluster, to_fetch)
        else:
            for block, future in to_fetch:
                self._pool.submit(resolve_future, future, block.fetch, self._client, self._cache)
        wait_for_results(list(ready.values()), self._client.progress)

    def release_blocks(self, cell_index: int, is_built: bool) -> None:
        """Release a cell's blocks; unless `is_built` they stay for the next run, space allowing."""
        with self._lock:
            self._in_use.pop(cell_index, None)
            if is_built:
                del self._pending_cells[self._cells[cell_index].key]
                for entry in self._entries.values():
                    entry.cell_indices.discard(cell_index)
            for name in self._select_evictions():
                self._entries.pop(name, None)
                self._inherited.pop(name, None)
                self._cache.remove_block(name)

    def _select_evictions(self) -> list[str]:
        """Return unreferenced blocks, and then, until the rest fit, those needed last."""
        in_use = set().union(*self._in_use.values())
        idle = {
            name: entry
            for name, entry in self._entries.items()
            if name not in in_use and entry.ready.done()
        }
        evicted = [name for name, entry in idle.items() if not entry.cell_indices]
        referenced = {name: entry for name, entry in idle.items() if entry.cell_indices}
        sizes = self._inherited | {name: entry.bytes for name, entry in referenced.items()}
        excess = sum(sizes.values()) - self._capacity_bytes
        if excess > 0:
            last_first = sorted(referenced, key=lambda name: -min(referenced[name].cell_indices))
            for name in (*self._inherited, *last_first):
                if excess > 0:
                    evicted.append(name)
                    excess -= sizes[name]
        return evicted

    def _is_requested(self, name: str) -> bool:
        return name in self._entries and not _has_failed(self._entries[name].ready)

    def _find_dependent_cells(self, block: Block, requester: int) -> set[int]:
        keys = _find_cells_near_block(block.file.layout, block.index)
        cell_indices = {self._pending_cells[key] for key in keys if key in self._pending_cells}
        scene = block.file.asset.scene_id
        if scene not in self._scene_ids[requester]:
            return cell_indices  # a fallback scene, which the neighbours will also use
        return {cell_index for cell_index in cell_indices if scene in self._scene_ids[cell_index]}

    def _fetch_on_cluster(
        self, cluster: Executor, to_fetch: list[tuple[Block, Future[None]]]
    ) -> None:
        blocks = [block for block, _ in to_fetch]
        task = cluster.submit(fetch_blocks, blocks, self._cache, self._client.retries)
        try:
            (errors,) = wait_for_results([task], self._client.progress)
        except Exception as failure:
            task.cancel()
            errors = [failure] * len(to_fetch)
        for (block, ready), error in zip(to_fetch, errors, strict=True):
            if error:
                ready.set_exception(error)
            else:
                self._client.on_bytes(block.file.get_download_bytes(block.index))
                ready.set_result(None)


def _has_failed(future: Future[Result]) -> bool:
    return future.done() and future.exception() is not None


@lru_cache(maxsize=4096)
def _find_cells_near_block(layout: BlockLayout, block: int) -> list[int]:
    west, south, east, north = layout.get_bounds(layout.get_window(block))
    x, y = np.array([west, east, west, east]), np.array([south, south, north, north])
    lon, lat = get_transform(layout.crs, LONLAT)(x, y)
    lon = lon[0] + (lon - lon[0] + 180) % 360 - 180  # continuous across the antimeridian
    bounds = buffer_bounds([lon.min(), lat.min(), lon.max(), lat.max()], _MARGIN_M)
    return list_cells_in_box(tuple(bounds))
