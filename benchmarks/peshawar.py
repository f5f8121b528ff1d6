"""Train, score and estimate on a real 640 m window of Peshawar, from the plugin's zip.

The window lies in one completely mapped quadrat. It is cut into a grid of blocks, which serve as
quadrats, so each roof is scored by a model that was fitted without its block.
"""

import json
import tempfile
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from sklearn.metrics import roc_auc_score

from benchmarks.command_line import parse_options
from benchmarks.real import DATA, require_data
from benchmarks.session import install_plugin, run_with_log

PESHAWAR = DATA / "peshawar"
BLOCKS_PER_SIDE = 3


def cut_into_blocks(area):
    """Return a grid of declared quadrats over the bounds of `area`."""
    west, south, east, north = area.total_bounds
    x = np.linspace(west, east, BLOCKS_PER_SIDE + 1)
    y = np.linspace(south, north, BLOCKS_PER_SIDE + 1)[:, None]
    boxes = shapely.box(x[:-1], y[:-1], x[1:], y[1:]).ravel()
    names = [f"block {index}" for index in range(len(boxes))]
    return gpd.GeoDataFrame({"name": names, "rule1_complete": True}, geometry=boxes, crs=area.crs)


def run_chain(run, directory, blocks):
    """Estimate the window with only `blocks` and their PV mapped; return the capacity summary."""
    directory.mkdir()
    blocks.to_file(directory / "quadrats.gpkg")
    gpd.read_file(PESHAWAR / "pv.gpkg").clip(blocks).to_file(directory / "pv.gpkg")
    roofs = {"BUILDINGS": PESHAWAR / "footprints.gpkg", "COMPOSITE": PESHAWAR / "s2.tif"}
    pv, training, scores = directory / "pv.gpkg", directory / "training", directory / "scores"
    run("train", **roofs, QUADRATS=directory / "quadrats.gpkg", PV=pv, OUTPUT=training)
    area = PESHAWAR / "area.gpkg"
    run("scoreregion", **roofs, AREA=area, MODEL=training / "model.json", OUTPUT=scores)
    run("capacity", SCORES=scores, TRAINING=training, PV=pv, OUTPUT=directory / "capacity")
    return json.loads((directory / "capacity" / "summary.json").read_text("utf-8"))


def compute_aucs(roofs):
    """Return the AUC of the held-out scores, that of roof area alone, and their difference."""
    model, size = (roc_auc_score(roofs.has_pv, roofs[key]) for key in ("p_roofclf", "roof_area_m2"))
    return pd.Series({"classifier": model, "roof area alone": size, "difference": model - size})


def bootstrap_aucs(roofs, replicate_count, rng):
    """Return `compute_aucs` with 90% percentile intervals, from resampling whole blocks."""
    blocks = list(roofs.groupby("quadrat").indices.values())
    replicates = pd.DataFrame(
        compute_aucs(roofs.iloc[np.concatenate([blocks[index] for index in indices])])
        for indices in rng.integers(len(blocks), size=(replicate_count, len(blocks)))
    )
    low, high = replicates.quantile(0.05), replicates.quantile(0.95)
    return pd.DataFrame({"AUC": compute_aucs(roofs), "low": low, "high": high})


def report_peshawar(run, directory, is_tiny):
    """Print the held-out AUCs, and the estimates from all blocks and from each half of them."""
    blocks = cut_into_blocks(gpd.read_file(PESHAWAR / "area.gpkg"))
    true_m2 = gpd.read_file(PESHAWAR / "pv.gpkg").union_all().area
    cases = {"all": blocks, "even": blocks[::2], "odd": blocks[1::2]}
    for name, mapped_blocks in list(cases.items())[: 1 if is_tiny else None]:
        summary = run_chain(run, directory / name, mapped_blocks)
        ratios = {key: round(m2 / true_m2, 2) for key, m2 in summary["pv_area_m2"].items()}
        print(
            f"Peshawar, {name} blocks mapped: pv_area_m2 / {true_m2:,.0f} m² is {ratios}, on "
            f"{summary['measured_share']:.0%} of the roof area"
        )
    training = directory / "all" / "training"
    roofs = gpd.read_file(training / "buildings.gpkg", ignore_geometry=True)
    roofs = roofs.dropna(subset="p_roofclf")
    print(f"Peshawar: {len(roofs)} roofs, {roofs.has_pv.sum()} with PV")
    print(bootstrap_aucs(roofs, 20 if is_tiny else 2000, np.random.default_rng(0)).round(3))
    summary = json.loads((training / "summary.json").read_text("utf-8"))
    print({key: summary[key] for key in ("median_auc", "median_auc_within_size", "imagery")})


if __name__ == "__main__":
    options = parse_options(__doc__)
    require_data("peshawar")
    with tempfile.TemporaryDirectory() as scratch:
        runner = run_with_log if options.tiny else install_plugin(Path(scratch))
        report_peshawar(runner, Path(scratch), options.tiny)
