"""The review on real roofs, from the plugin's zip.

Bern's register plays the validators in one review of two dates; `field` measures its accuracy over
many draws. Berlin's weak labels show what the product says of useless imagery.
"""

import argparse
import tempfile
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from benchmarks.command_line import parse_options
from benchmarks.real import DATA, require_data
from benchmarks.reviewers import fill_sheet
from benchmarks.session import install_plugin, run_with_log
from earthpv_qgis.geometry import wkb
from earthpv_qgis.geometry.footprints import Footprints, format_building_ids

BERN = DATA / "bern_register" / "roofs.parquet"


def sum_by_building_id(roofs, values):
    footprints = Footprints.from_wkb(wkb.from_shapely(roofs.to_crs(4326).geometry.to_numpy()))
    ids = format_building_ids(footprints.compute_hashes()).to_pylist()
    return pd.Series(values.to_numpy(float)[footprints.row]).groupby(ids).sum()


def run_review(run, directory, truth, inputs, roof_count, with_areas=True, before=None):
    """Draw a review, simulate all its ratings, and estimate, each through qgis_process."""
    review = directory / "review"
    rng = np.random.default_rng(0)
    run("drawreview", **inputs, ROOFS=roof_count, BLOCK_COUNT=0, OUTPUT=review)
    for rating_index, name in enumerate(("verdicts.csv", "second-look.csv"), 1):
        sheet = fill_sheet(pd.read_csv(review / "tiles" / name), truth, rng, before=before)
        sheet.drop(columns=[] if with_areas else "earthpv:pv_m2").to_csv(
            directory / "back.csv", index=False
        )
        dates = (
            {} if before is None else {"IMAGERY_DATE": "2025-07-31", "BEFORE_DATE": "2022-12-31"}
        )
        response_path = directory / "back.csv"
        run(
            "importreview",
            REVIEW=review,
            FILES=[str(response_path)],
            REVIEWER=f"labels {rating_index}",
            **dates,
        )
    return run("capacity", **inputs, REVIEW=review, OUTPUT=directory / "capacity")


def run_berlin(run, directory, roof_count):
    """Run on the labelled roofs only. Their northern half, in six strips, serves as quadrats."""
    roofs = gpd.read_parquet(DATA / "berlin" / "roofs.parquet").query("labelled")
    west, _, east, north = roofs.total_bounds
    edges = np.linspace(west, east, 7)
    middle = roofs.bounds.miny.median()
    strips = shapely.box(edges[:-1], middle, edges[1:], north)
    quadrats = gpd.GeoDataFrame({"name": list("abcdef")}, geometry=strips, crs=roofs.crs)
    quadrats.assign(rule1_complete=True).to_file(directory / "quadrats.gpkg")
    mapped = roofs.has_pv & roofs.intersects(shapely.union_all(strips))
    roofs[mapped][["geometry"]].to_file(directory / "pv.gpkg")
    roofs.to_file(directory / "roofs.gpkg")
    imagery = dict(
        BUILDINGS=directory / "roofs.gpkg", COMPOSITE=DATA / "berlin" / "s2_2024-10-24.tif"
    )
    inputs = dict(SCORES=directory / "scores", TRAINING=directory / "training")
    labels = dict(QUADRATS=directory / "quadrats.gpkg", PV=directory / "pv.gpkg")
    log = run("train", **labels, **imagery, OUTPUT=inputs["TRAINING"])
    run(
        "scoreregion",
        **imagery,
        MODEL=directory / "training" / "model.json",
        OUTPUT=inputs["SCORES"],
    )
    log += run_review(
        run,
        directory,
        sum_by_building_id(roofs, roofs.has_pv),
        inputs,
        roof_count,
        with_areas=False,
    )
    log += run(
        "train", **labels, **imagery, REVIEW=directory / "review", OUTPUT=directory / "again"
    )
    return log


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the results in")
    options = parse_options(parser)
    require_data("bern_register", "berlin")
    with tempfile.TemporaryDirectory() as scratch:
        home = options.keep or Path(scratch)
        for name in ("bern", "berlin"):
            (home / name).mkdir(parents=True)
        run = run_with_log if options.tiny else install_plugin(home)
        roofs = gpd.read_parquet(BERN)[: 1000 if options.tiny else None]
        roofs.to_file(home / "bern" / "roofs.gpkg")
        inputs = {"BUILDINGS": home / "bern" / "roofs.gpkg"}
        logs = {
            "Bern": run_review(
                run,
                home / "bern",
                sum_by_building_id(roofs, roofs.pv_m2),
                inputs,
                100 if options.tiny else 1500,
                before=sum_by_building_id(roofs, roofs.pv_m2_2022),
            ),
            "Berlin": run_berlin(run, home / "berlin", 100 if options.tiny else 600),
        }
        for site, log in logs.items():
            for line in log.splitlines():
                if any(word in line for word in ("MWp", "adds nothing", "AUC ")):
                    print(f"{site}: {line.strip().lstrip('.0123456789')}", flush=True)


if __name__ == "__main__":
    main()
