"""Selection of the roofs that the scripted reviewer rates, and the run of QGIS on them."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import shapely

from benchmarks.commits import ROOT
from benchmarks.reviewing import model
from benchmarks.reviewing.tile_server import TileServer
from tests.helpers import make_import_blocker
from tests.test_stock_qgis import MISSING_BY_BUILD
from tools.start_qgis import start_qgis

SCRIPT = f"import sys\nsys.path.append({str(ROOT)!r})\nimport benchmarks.reviewing.dock_session\n"


def select_roofs(roofs, sample_size, roof_count):
    """Return `roof_count` of `roofs`, with the mix of a sample of `sample_size` drawn by area."""
    roofs = roofs.sort_values(["corner_count", "roof_m2"])
    probability = roofs.roof_m2 / roofs.roof_m2.sum()
    for _ in range(20):
        probability = np.minimum(probability * sample_size / probability.sum(), 1)
    positions = (np.arange(roof_count) + 0.5) / roof_count * probability.sum()
    return roofs.iloc[np.unique(np.searchsorted(probability.cumsum(), positions))]


def to_records(roofs):
    points = roofs.representative_point().to_crs(4326)
    records = roofs[["outlines", "look_count", "corner_count"]].assign(
        point=shapely.get_coordinates(points).tolist(),
        yard=roofs.buffer(model.YARD_M, 4).to_crs(4326).to_wkt(),
        array_m2=[sum(outline["area_m2"] for outline in each) for each in roofs.outlines],
    )
    return records.to_dict("records")


def run_dock(version, tree, roofs, block_count, site, directory):
    """Have the scripted reviewer rate `roofs` in the plugin of `tree`, and return its counts."""
    directory.mkdir()
    roofs[["geometry"]].to_file(buildings := directory / "buildings.gpkg")
    (directory / "sitecustomize.py").write_text(make_import_blocker(MISSING_BY_BUILD["windows"]))
    busy_path = directory / "busy"
    screen = ["Xvfb", "-displayfd", "1", "-screen", "0", "1366x768x24", "-nolisten", "tcp"]
    with (
        closing(TileServer(site / "ortho.vrt", busy_path)) as server,
        subprocess.Popen(screen, stdout=subprocess.PIPE, text=True) as display,
    ):
        plan = {"version": version, "roofs": to_records(roofs), "tile_url": server.url}
        plan |= {"buildings": str(buildings), "busy_path": str(busy_path)}
        plan["block_count"] = block_count
        (directory / "plan.json").write_text(json.dumps(plan))
        try:
            exit_code = start_qgis(
                directory,
                SCRIPT,
                tree,
                DISPLAY=f":{display.stdout.readline().strip()}",
                QT_QPA_PLATFORM="xcb",
                PYTHONPATH=os.pathsep.join([str(directory), os.environ.get("PYTHONPATH", "")]),
                XDG_CACHE_HOME=str(directory),
                EARTHPV_PLAN=str(directory / "plan.json"),
                EARTHPV_IMAGES=str(directory),
            )
        finally:
            display.terminate()
    if exit_code:
        sys.exit(f"QGIS exited with code {exit_code} in the {version} dock.")
    return json.loads((directory / "result.json").read_text())
