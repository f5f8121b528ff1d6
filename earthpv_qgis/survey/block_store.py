"""The tables of review.gpkg that hold the sampled blocks and the frames they were drawn from."""

import sqlite3
import zlib

import numpy as np
import pandas as pd
import shapely

from ..core.enums import UnitType
from ..storage.geopackage import add_table, from_blobs, has_table, insert_rows, to_blob
from .block_frame import BlockFrame
from .transaction import REVIEW_TABLES

_BLOCK_COLUMNS = {
    "block_id": "TEXT",
    "unit_type": "TEXT",
    "rank": "INTEGER",
    "tile": "TEXT",
    "inclusion_probability": "REAL",
    "priority": "REAL",
    "square_fraction": "REAL",
    "cell": "TEXT",
    "roof_area_m2": "REAL",
    **{name: sql for name, sql in REVIEW_TABLES["roofs"].items() if name != "spread_position"},
}
_FRAME_COLUMNS = (
    "wave INTEGER, unit_type TEXT, block_size_m REAL, blocks INTEGER, area BLOB, squares BLOB"
)
_SQUARE_RECORD = np.dtype([("square", "<i8"), ("size", "<f8"), ("land_m2", "<f4")])
"""`squares` holds these, compressed: a country has a million, too many for a row each."""


def insert_blocks(db: sqlite3.Connection, blocks: pd.DataFrame) -> None:
    """Append `blocks` to the layer `blocks`, which is created if it is missing."""
    if not has_table(db, "blocks"):
        add_table(db, "blocks", ", ".join(map(" ".join, _BLOCK_COLUMNS.items())), "MULTIPOLYGON")
    rows = blocks.assign(block_id=blocks.building_id).reindex(columns=list(_BLOCK_COLUMNS))
    rows["geom"] = [to_blob(shape, multi=True) for shape in blocks.geometry]
    insert_rows(db, "blocks", rows.to_dict("records"))


def read_blocks(db: sqlite3.Connection) -> pd.DataFrame:
    """Return the blocks as a `SampleSchema` table in review order, which may be empty."""
    names = ["fid", "geom", *_BLOCK_COLUMNS]
    query = f"SELECT {', '.join(names)} FROM blocks ORDER BY rank"  # nosec B608
    rows = db.execute(query) if has_table(db, "blocks") else ()
    blocks = pd.DataFrame(map(tuple, rows), columns=names)
    blocks["geometry"] = from_blobs(blocks.pop("geom").tolist())
    dtypes = {"INTEGER": int, "REAL": float, "BOOLEAN": bool}
    numeric = {name: dtypes[sql] for name, sql in _BLOCK_COLUMNS.items() if sql != "TEXT"}
    blocks = blocks.assign(visit=blocks.visit.astype(float).fillna(1)).astype(numeric)
    blocks = blocks.rename(columns={"block_id": "building_id"})
    return blocks.assign(p_roofclf=np.nan, density_per_km2=np.nan)


def store_block_frame(db: sqlite3.Connection, wave: int, frame: BlockFrame) -> None:
    if not has_table(db, "block_frames"):
        add_table(db, "block_frames", _FRAME_COLUMNS)
    columns = [frame.squares.index, frame.squares["size"], frame.squares.land_m2]
    row = {
        "wave": wave,
        "unit_type": frame.unit_type.value,
        "block_size_m": frame.block_size_m,
        "blocks": frame.block_count,
        "area": frame.area.wkb,
        "squares": zlib.compress(np.rec.fromarrays(columns, _SQUARE_RECORD).tobytes(), 1),
    }
    db.execute("DELETE FROM block_frames WHERE wave = ?", [wave])
    insert_rows(db, "block_frames", [row])


def read_block_frames(db: sqlite3.Connection) -> dict[int, BlockFrame]:
    """Return the frame of each wave of blocks."""
    frames = {}
    for row in db.execute("SELECT * FROM block_frames") if has_table(db, "block_frames") else ():
        records = np.frombuffer(zlib.decompress(row["squares"]), _SQUARE_RECORD)
        columns = {name: records[name].astype(float) for name in ("size", "land_m2")}
        frames[row["wave"]] = BlockFrame(
            UnitType(row["unit_type"]),
            row["block_size_m"],
            shapely.from_wkb(row["area"]),
            pd.DataFrame(columns, records["square"].astype(np.int64)),
            row["blocks"],
        )
    return frames
