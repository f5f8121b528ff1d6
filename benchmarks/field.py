"""Accuracy and coverage under field conditions, through the public functions.

All reviewers are simulated. They fill in a review's spreadsheets: with typed areas, or with the
verdict `mapped` and a layer of the outlines that they would trace. Each truth is a plain sum of
panel areas, so it does not depend on how EarthPV allocates them.
"""

import argparse
import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from benchmarks.accuracy import (
    format_accuracy_table,
    make_comparison_row,
    map_in_processes,
    skip_unmeasured_work,
)
from benchmarks.command_line import parse_options
from benchmarks.real import DATA, require_data
from benchmarks.real_roofs import BERN, sum_by_building_id
from benchmarks.reviewers import (
    drop_areas,
    fill_sheet,
    import_sheet,
    rate_by_outlines,
    rate_review,
    read_sheet,
)
from earthpv_qgis import capacity, draw_review, score_region, train
from earthpv_qgis.core.enums import KWP_PER_M2
from earthpv_qgis.geometry import wkb
from earthpv_qgis.geometry.geodesy import compute_area_m2
from earthpv_qgis.simulation import field_conditions as conditions
from earthpv_qgis.simulation import writers
from earthpv_qgis.simulation.scene import render_scene
from earthpv_qgis.simulation.world import simulate_world

DRAWS_PER_WORLD = 10
TOWN_BOX = 73.0, 30.5, 73.2, 30.6
TARGET_DATE = pd.Timestamp("2026-06-30")
ANNUAL_GROWTH = 0.6
GROWTH_RANGE = 0.4, 0.8
OVERTRACING = 1.3
AUDITOR = "simulated auditor"


@dataclass(frozen=True)
class Size:
    draw_count: int
    scale: float
    """Multiplies a simulated town's buildings, and the units of the default sample."""


def write_shapes(path, shapes, **fields):
    gpd.GeoDataFrame(fields, range(len(shapes)), geometry=list(shapes), crs=4326).to_parquet(path)
    return path


def read_shapes(path):
    return gpd.read_file(path).to_crs(4326).geometry.to_numpy()


def sum_dissolved_m2(arrays):
    return compute_area_m2(shapely.get_parts(shapely.union_all(arrays))).sum()


def estimate(directory, review, **options):
    return capacity(review=review, output=directory / "capacity", **options)


def draw(directory, rng, **options):
    shutil.rmtree(directory / "review", ignore_errors=True)
    draw_review(output=directory / "review", seed=int(rng.integers(2**30)), **options)
    return directory / "review"


def audit_by_areas(review, truth, rng):
    import_sheet(review, fill_sheet(read_sheet(review, "audit.csv"), truth, rng), AUDITOR)


def audit_by_outlines(review, panels):
    """Audit with `panels` moved by 1 cm, since the reviewers' own outlines would be no audit."""
    sheet = read_sheet(review, "audit.csv").assign(**{"earthpv:verdict": "mapped"})
    layer = (gpd.read_parquet if panels.suffix == ".parquet" else gpd.read_file)(panels).to_crs(
        4326
    )
    layer.geometry = layer.translate(1e-7)
    import_sheet(review, sheet, AUDITOR, panel_layer=layer)


def run_census(directory, rng, size):
    """Rate every roof and every block, which leaves only the error of allocation."""
    for name, files in {
        "peshawar": ("footprints", "area", "pv"),
        "wallonia": ("osm_buildings", "tiles", "panels"),
    }.items():
        buildings, area, panels = (DATA / name / f"{file}.gpkg" for file in files)
        inputs = {"buildings": buildings, "area": area}
        review = draw(directory, rng, roofs=10_000, block_count=5000, **inputs)
        rate_by_outlines(review, panels)
        total = estimate(directory, review, **inputs)["total_pv_area_m2"]
        yield make_comparison_row(f"{name}, census", total, sum_dissolved_m2(read_shapes(panels)))


@cache
def load_bern():
    """Return Bern's roofs, and a scaled copy of each PV roof that has the area of its panels."""
    roofs = gpd.read_parquet(BERN).to_crs(4326)
    hosts = roofs[roofs.pv_m2 > 0]
    outlines = hosts.geometry.to_numpy()
    arrays = conditions.scale_outlines(outlines, hosts.pv_m2.to_numpy() / compute_area_m2(outlines))
    return roofs, arrays


def run_mapped(directory, rng, size):
    """Map the sampled roofs after the review. A fifth of all PV is mapped before odd draws."""
    roofs, arrays = load_bern()
    truth = sum_by_building_id(roofs, roofs.pv_m2)
    tree = shapely.STRtree(shapely.centroid(arrays))
    for index in range(size.draw_count):
        is_mapped = rng.random(len(arrays)) < 0.2 * (index % 2)
        pv = write_shapes(directory / "pv.parquet", arrays[is_mapped]) if index % 2 else None
        review = draw(directory, rng, buildings=BERN, pv=pv, roofs=1500, block_count=0)
        rate_review(review, truth, rng)
        audit_by_areas(review, truth, rng)
        summary = estimate(directory, review, buildings=BERN, pv=pv)
        before = summary["pv_area_m2"]
        sampled = gpd.read_file(review / "review.gpkg", layer="roofs").geometry.to_numpy()
        is_mapped[tree.query(shapely.convex_hull(sampled), "contains")[1]] = True
        pv = write_shapes(directory / "later.parquet", arrays[is_mapped])
        after = estimate(directory, review, buildings=BERN, pv=pv)["pv_area_m2"]
        yield make_comparison_row("Bern, before mapping", before, truth.sum())
        yield make_comparison_row("Bern, after mapping", after, truth.sum())
        yield make_comparison_row("Bern, after / before", after, before["estimate"])
        yield make_comparison_row("Bern, MWp", summary["best_mwp"], roofs.kwp.sum() / 1000)


def run_points(directory, rng, size):
    points = gpd.read_parquet(BERN.with_name("points.parquet")).to_crs(4326)
    points["pv_m2"] = points.kwp / KWP_PER_M2
    inputs = {"buildings": BERN, "area": BERN.with_name("area.gpkg")}
    for _ in range(size.draw_count):
        review = draw(directory, rng, design="blocks", block_count=300, block_size_m=250, **inputs)
        blocks = gpd.read_file(review / "review.gpkg", layer="blocks")
        truth = points.sjoin(blocks).groupby("block_id").pv_m2.sum()
        rate_review(review, truth, rng)
        audit_by_areas(review, truth, rng)
        total = estimate(directory, review, **inputs)["total_pv_area_m2"]
        yield make_comparison_row("Bern's points, 300 blocks", total, points.pv_m2.sum())


def run_missing(directory, rng, size):
    """Remove a tenth of Bern's buildings as whole estates, and a tenth one by one."""
    roofs, arrays = load_bern()
    is_missing = conditions.select_missing_estates(roofs.bounds.to_numpy(), 0.1, rng)
    is_missing |= rng.random(len(roofs)) < 1 / 9
    buildings = write_shapes(directory / "roofs.parquet", roofs.geometry[~is_missing])
    area = BERN.with_name("area.gpkg")
    arrays = arrays[shapely.within(arrays, read_shapes(area)[0])]
    panels = write_shapes(directory / "panels.parquet", arrays)
    inputs = {"buildings": buildings, "area": area}
    case = "Bern without a fifth of its buildings"
    yield from sample_by_outlines(case, directory, rng, size, panels, **inputs)


def run_wallonia(directory, rng, size):
    site = DATA / "wallonia"
    panels = write_shapes(directory / "panels.parquet", read_shapes(site / "panels.gpkg"))
    inputs = {"buildings": site / "osm_buildings.gpkg", "area": site / "tiles.gpkg"}
    yield from sample_by_outlines("Wallonia", directory, rng, size, panels, **inputs)


def sample_by_outlines(case, directory, rng, size, panels, **inputs):
    """Draw, rate and audit the default sample of 600 roofs and 300 blocks."""
    truth_m2 = sum_dissolved_m2(gpd.read_parquet(panels).geometry.to_numpy())
    counts = {"roofs": round(600 * size.scale), "block_count": round(300 * size.scale)}
    for _ in range(size.draw_count):
        review = draw(directory, rng, **counts, **inputs)
        rate_by_outlines(review, panels)
        audit_by_outlines(review, panels)
        total = estimate(directory, review, **inputs)["total_pv_area_m2"]
        yield make_comparison_row(case, total, truth_m2)


class Town:
    """Two uneven cells, in which a tenth of the arrays reach across the next lot."""

    def __init__(self, directory, rng, scale):
        counts = scale * np.exp(rng.uniform(np.log(6000), np.log(25_000), (1, 2)))
        self.world = conditions.widen_arrays(simulate_world(TOWN_BOX, counts, rng), 0.1, rng)
        self.roofs = wkb.to_shapely(writers.encode_wkb(self.world.roofs))
        self.arrays = wkb.to_shapely(writers.encode_wkb(self.world.panels))
        self.truth_m2 = self.world.panel_area_m2.sum()
        self.buildings = directory / "buildings.parquet"
        writers.write_buildings(self.world, self.buildings)
        self.panels = write_shapes(directory / "panels.parquet", self.arrays)


def run_reviewers(directory, rng, size):
    """Rate each draw of 1,000 roofs under three conditions, each in a copy of its own."""
    town = Town(directory, rng, size.scale)
    for _ in range(size.draw_count):
        drawn = draw(directory, rng, buildings=town.buildings, roofs=1000, block_count=0)
        for rate in (rate_on_old_imagery, rate_with_shared_errors, rate_with_wrong_verdicts):
            review = shutil.copytree(drawn, directory / "copy")
            yield rate(town, directory, review, rng)
            shutil.rmtree(review)


def rate_on_old_imagery(town, directory, review, rng):
    imagery = conditions.DatedImagery.sample(TOWN_BOX, 12, 4, rng)
    dates = TARGET_DATE - pd.to_timedelta(np.round(imagery.age_years * 365.25), "D")
    scenes = write_shapes(directory / "dates.parquet", imagery.scenes, date=dates.astype(str))
    visible = town.arrays[imagery.select_visible(town.arrays, ANNUAL_GROWTH, rng)]
    panels = write_shapes(directory / "visible.parquet", visible)
    rate_by_outlines(review, panels, imagery_date_layer=scenes)
    projection = {"target_date": str(TARGET_DATE.date()), "annual_growth_range": GROWTH_RANGE}
    summary = estimate(directory, review, buildings=town.buildings, **projection)
    case = "Imagery 0 to 4 years old"
    return make_comparison_row(case, summary["projected"]["pv_area_m2"], town.truth_m2)


def rate_with_shared_errors(town, directory, review, rng):
    look_alikes = conditions.sample_look_alikes(town.roofs, 0.03, rng)
    traced = conditions.scale_outlines(np.append(town.arrays, look_alikes), OVERTRACING)
    rate_by_outlines(review, write_shapes(directory / "traced.parquet", traced))
    audit_by_outlines(review, town.panels)
    area_m2 = estimate(directory, review, buildings=town.buildings)["pv_area_m2"]
    return make_comparison_row("Look-alikes and overtracing, audited", area_m2, town.truth_m2)


def rate_with_wrong_verdicts(town, directory, review, rng):
    """Stop at a random roof, with the further ratings of up to 150 roofs still due."""
    truth = writers.compute_true_pv_m2(town.world)
    sheet = read_sheet(review, "verdicts.csv")[: rng.integers(300, 1001)]
    followed_ids = sheet["earthpv:id"][: len(sheet) - rng.integers(151)]
    measured_ids = set()
    for index in range(4):
        filled = fill_sheet(sheet, truth, rng, wrong=0.05, tracing_sd=0.1)
        import_sheet(review, drop_areas(filled, measured_ids), f"simulated {index}")
        measured_ids |= set(filled["earthpv:id"][filled["earthpv:pv_m2"].notna()])
        sheet = read_sheet(review, "second-look.csv")
        if (sheet := sheet[sheet["earthpv:id"].isin(followed_ids)]).empty:
            break
    area_m2 = estimate(directory, review, buildings=town.buildings)["pv_area_m2"]
    return make_comparison_row("5% wrong verdicts, stopped anywhere", area_m2, town.truth_m2)


def run_estates(directory, rng, size):
    """Remove whole estates from a simulated town, and add farm arrays to it."""
    town = Town(directory, rng, size.scale)
    is_missing = conditions.select_missing_estates(town.world.roofs.bounds, 0.1, rng)
    farm_arrays = conditions.sample_farm_arrays(TOWN_BOX, town.roofs, 150, rng)
    panels = write_shapes(directory / "all.parquet", np.append(town.arrays, farm_arrays))
    inputs = {
        "buildings": write_shapes(directory / "roofs.parquet", town.roofs[~is_missing]),
        "area": write_shapes(directory / "area.parquet", [shapely.box(*TOWN_BOX)]),
    }
    case = "Missing estates and farm arrays"
    yield from sample_by_outlines(case, directory, rng, size, panels, **inputs)


def run_sited(directory, rng, size):
    """Site 12 quadrats on high adoption, with a preference that varies from draw to draw."""
    town = Town(directory, rng, size.scale)
    inputs = {"buildings": town.buildings, "imagery": directory / "composites"}
    writers.write_scene(render_scene(town.world, rng), TOWN_BOX, inputs["imagery"])
    scores, training = directory / "scores", directory / "training"
    for _ in range(size.draw_count):
        boxes = town.world.sample_quadrats(12, rng, rng.uniform(1, 4))
        fields = {"name": range(len(boxes)), "rule1_complete": True}
        quadrats = write_shapes(directory / "quadrats.parquet", boxes, **fields)
        tags, panels = writers.sample_mapped_pv(town.world, boxes, 0, rng)
        pv = write_shapes(directory / "pv.parquet", panels, **tags.to_dict("list"))
        train(quadrats, pv, **inputs, output=training, ablation=False)
        score_region(**inputs, model=training / "model.json", output=scores)
        area_m2 = capacity(scores, training, directory / "capacity")["pv_area_m2"]
        yield make_comparison_row("Sited quadrats alone", area_m2, town.truth_m2)


RUNS = run_mapped, run_points, run_missing, run_wallonia, run_reviewers, run_sited, run_estates
CASES = {run.__name__.removeprefix("run_"): run for run in (run_census, *RUNS)}
SIMULATED_CASES = {"reviewers", "sited", "estates"}


def run_world(task, size, output_directory):
    name, seed = task
    with tempfile.TemporaryDirectory() as directory, skip_unmeasured_work():
        rows = list(CASES[name](Path(directory), np.random.default_rng(seed), size))
    if output_directory:
        pd.DataFrame(rows).to_csv(output_directory / f"{name}-{seed}.csv", index=False)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--worlds", type=int, default=20)
    parser.add_argument("--draws", type=int, default=DRAWS_PER_WORLD, help="in each world")
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--keep", type=Path, help="a directory for the estimates of each draw")
    options = parse_options(parser, cases=["estates"], worlds=1, draws=1, processes=1)
    if not set(options.cases) <= SIMULATED_CASES:
        require_data("bern_register", "peshawar", "wallonia")
    size = Size(options.draws, 0.1 if options.tiny else 1)
    seeds = range(options.first_seed, options.first_seed + options.worlds)
    tasks = [(name, seed) for seed in seeds for name in options.cases]
    tasks = [task for task in tasks if task[0] != "census" or task[1] == seeds[0]]
    task = partial(run_world, size=size, output_directory=options.keep)
    print(format_accuracy_table(map_in_processes(task, tasks, options.processes)))


if __name__ == "__main__":
    main()
