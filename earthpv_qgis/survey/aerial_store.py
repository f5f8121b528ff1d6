"""The table of review.gpkg that holds the first phase of each aerial wave, with its predictions."""

import sqlite3

import pandas as pd
import shapely

from ..storage.geopackage import add_table, has_table, insert_rows, list_columns

AERIAL_COLUMNS = "aerial_m2", "first_phase_probability"
"""The layer `roofs` gets these too, with a review's first aerial wave."""
_TABLE = "aerial_roofs"
_COLUMNS = {"wave": "INTEGER", "building_id": "TEXT", "cell": "TEXT", "outline": "BLOB"}
_COLUMNS |= dict.fromkeys(AERIAL_COLUMNS, "REAL")


def insert_aerial_roofs(db: sqlite3.Connection, roofs: pd.DataFrame | None) -> None:
    if roofs is None or roofs.empty:
        return
    if not has_table(db, _TABLE):
        add_table(db, _TABLE, ", ".join(map(" ".join, _COLUMNS.items())))
    for name in AERIAL_COLUMNS:
        if name not in list_columns(db, "roofs"):
            db.execute(f"ALTER TABLE roofs ADD COLUMN {name} REAL")
    rows = roofs.assign(outline=shapely.to_wkb(roofs.geometry.to_numpy()))
    insert_rows(db, _TABLE, rows[list(_COLUMNS)].to_dict("records"))


def read_aerial_roofs(db: sqlite3.Connection) -> pd.DataFrame:
    """Return the roofs that have a prediction, in the order of their waves."""
    query = f"SELECT {', '.join(_COLUMNS)} FROM {_TABLE} ORDER BY fid"  # nosec B608
    rows = db.execute(query) if has_table(db, _TABLE) else ()
    roofs = pd.DataFrame(map(tuple, rows), columns=list(_COLUMNS))
    roofs["geometry"] = shapely.from_wkb(roofs.pop("outline").to_numpy(object))
    return roofs.astype({"wave": "int64"} | dict.fromkeys(AERIAL_COLUMNS, float))
