"""A simulated study whose true capacity is known."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from ..core.arrays import BoolArray, GeometryArray, may_intersect_boxes
from ..core.enums import FOOTPRINT_REVIEW_ROOFS, KWP_PER_M2, SITE_KWP_PER_M2, UnitType
from ..core.imagery_source import ImagerySource, LicenceClass, SourceType
from ..core.progress import SILENT, Progress
from ..geometry import wkb as wkbs
from ..geometry.cells import format_cell_name
from ..geometry.geodesy import buffer_bounds, compute_area_m2
from ..labels.declarations import Declaration
from ..osm.features import TaggedFeature
from ..storage.atomic_write import stage_directory
from ..storage.overwrite_protection import require_absent
from ..storage.vector_writer import write_layer
from ..study.study import TRUTH_FILE, TRUTH_FORMAT, Study
from ..survey.draw import draw_sample
from ..survey.options import DrawReviewOptions
from ..survey.repository import Review
from . import writers
from .field_conditions import sample_farm_arrays, widen_arrays
from .landscape_files import BUILDINGS_FILE, ROOF_SHIFT_FIELDS
from .reviewers import IMAGERY_NAME, Ground, simulate_ratings
from .scene import flood_fields, render_scene
from .world import World, sample_new_arrays, simulate_world, sum_pv_area_by_cell
from .writers import BASELINE_DATES, DATES

TRUE_PV_FILE = "true_pv.gpkg"
REVIEW_DIRECTORY = "review-1"
BOX = 73.0, 30.5, 73.3, 30.7
BUILDING_COUNTS = [[22_000, 48_000, 12_000], [15_000, 33_000, 150]]
"""Per cell, from the south-west. The last is nearly empty."""
QUADRAT_COUNT = 30
MAPPED_FRACTION = 0.2
STALE_QUADRAT_COUNT = 3
LATE_FRACTION = 0.1
"""The stale quadrats were mapped on old imagery, which lacks this fraction of their arrays."""
WIDENED_FRACTION = 0.05
"""The fraction of the arrays outside the quadrats that are extended across the next lot, after the
composites' season."""
FARM_ARRAY_COUNT = 200
CLOUD_RADIUS_M = 1500
PLANT_TAGS = {"power": "plant", "plant:source": "solar", "plant:method": "photovoltaic"}
PLANT_ROW_COUNT = 24
UNRATED_COUNTS = {UnitType.ROOF: 60, UnitType.OFF_FOOTPRINT: 5}
"""The simulated reviewers leave the last units of the review to the user."""
FALSE_FOOTPRINT_COUNT = 25
TIME_SERIES_MARGIN_M = 1500
_INPUTS = {
    "buildings": BUILDINGS_FILE,
    "imagery": "composites",
    "regions": "districts.gpkg",
    "regions-2": "feeders.gpkg",
    "register": "register.csv",
    "earlier": "earlier",
    "scenes": "scenes",
}


class TrueGrowth(TypedDict):
    before_date: str
    date: str
    added_m2: float
    added_mwp: float
    percent: float


class Truth(TypedDict):
    simulated: bool
    seed: int
    buildings: int
    false_footprints: int
    late_installations: int
    installations: int
    pv_area_m2: float
    off_footprint_m2: float
    mwp: float
    rooftop_mwp: float
    ground_mwp: float
    pv_area_m2_by_cell: dict[str, float]
    growth: TrueGrowth


def write_demo(directory: Path, seed: int, with_review: bool, progress: Progress) -> Truth:
    """Simulate the world of `seed`, write it as a study in `directory`, and return its truth."""
    require_absent(directory, (*_INPUTS.values(), TRUE_PV_FILE, REVIEW_DIRECTORY, TRUTH_FILE))
    rng = np.random.default_rng(seed)
    history_rng, regions_rng, field_rng = (np.random.default_rng([seed, n]) for n in (1, 2, 3))
    world = simulate_world(BOX, np.array(BUILDING_COUNTS), rng)
    progress.report(0.1)
    scene = render_scene(world, rng, progress.subrange(0.1, 0.35))
    quadrats = world.sample_quadrats(QUADRAT_COUNT, rng)
    near_quadrats = may_intersect_boxes(
        world.panels.bounds, buffer_bounds(shapely.bounds(quadrats), 100)
    )
    world = widen_arrays(world, WIDENED_FRACTION * ~near_quadrats, field_rng)
    tags, panels = writers.sample_mapped_pv(world, quadrats, MAPPED_FRACTION, rng)
    arrays = shapely.STRtree(wkbs.to_shapely(writers.encode_wkb(world.panels)))
    array_counts = np.bincount(arrays.query(quadrats)[0], minlength=len(quadrats))
    quadrats = quadrats[np.argsort(-array_counts, kind="stable")]
    is_late = np.zeros(len(world.roof_index), bool)
    is_late[arrays.query(quadrats[:STALE_QUADRAT_COUNT], "contains")[1]] = True
    is_late &= rng.random(len(is_late)) < LATE_FRACTION
    is_mapped = ~is_late[tags.index]
    rows = zip(panels[is_mapped], tags[is_mapped].to_dict("records"), strict=True)
    plant = writers.locate_ground_plant(world)
    labels = [TaggedFeature("", *row) for row in (*rows, (plant, PLANT_TAGS))]
    # A year of scenes for the whole demo would be ten times its size.
    town = scene.crop(tuple(buffer_bounds(quadrats[0].bounds, TIME_SERIES_MARGIN_M)))
    unflooded = replace(town, pixels=town.pixels.copy())
    unmapped = shapely.box(*BOX).difference(shapely.union_all(quadrats))
    false_footprints = flood_fields(town, FALSE_FOOTPRINT_COUNT, unmapped, rng)
    is_new = sample_new_arrays(world, history_rng)
    # The quadrats' baseline composites lack only the late arrays, and the truth must agree.
    in_quadrats = arrays.query(quadrats, "intersects")[1]
    is_new[in_quadrats] = is_late[in_quadrats]
    farms = _sample_unmapped_farms(world, unmapped.difference(plant), field_rng)
    truth = _compute_truth(world, seed, len(false_footprints), is_late, is_new, plant, farms)
    ground = Ground(np.append(arrays.geometries, farms), np.append(~is_new, [True] * len(farms)))

    def write_rasters() -> None:
        clouded = scene.mask_cloud(*_locate_cloud(quadrats), CLOUD_RADIUS_M)
        writers.write_scene(clouded, BOX, paths["imagery"])
        writers.write_baseline(scene, is_late, quadrats, paths["earlier"], rng)
        writers.write_time_series(unflooded, paths["scenes"], rng)

    with stage_directory(directory) as staging, ThreadPoolExecutor(1, "earthpv") as executor:
        paths = {role: staging / name for role, name in _INPUTS.items()}
        rasters = executor.submit(write_rasters)
        _write_footprints(world, paths["buildings"], false_footprints)
        writers.write_districts(world, paths["regions"])
        writers.write_feeders(world, paths["regions-2"], regions_rng)
        writers.write_register(world, paths["register"], regions_rng)
        progress.report(0.45)
        _write_true_pv(ground, plant, staging / TRUE_PV_FILE)
        _create_study(staging, seed, quadrats, int(world.find_settled_squares().sum()), labels)
        if with_review:
            review = _draw_review(staging, seed, progress.subrange(0.5, 0.75))
            simulate_ratings(review, ground, history_rng, UNRATED_COUNTS)
        rasters.result()
        TRUTH_FORMAT.write(staging / TRUTH_FILE, truth)
        progress.report(1)
    progress.say(
        f"Simulated {truth['buildings']:,} buildings and {truth['installations']:,} PV "
        f"installations of {truth['mwp']:.1f} MWp."
    )
    return truth


def _write_footprints(world: World, path: Path, false_footprints: GeometryArray) -> None:
    wkb = pa.concat_arrays([writers.encode_wkb(world.roofs), wkbs.from_shapely(false_footprints)])
    shifts = world.true_roofs.bounds[:, :2] - world.roofs.bounds[:, :2]
    fields = pd.DataFrame(shifts, columns=ROOF_SHIFT_FIELDS, dtype="f4").reindex(range(len(wkb)))
    write_layer(path, fields.reset_index(names="number"), wkb)


def _write_true_pv(ground: Ground, plant: shapely.Polygon, path: Path) -> None:
    """Write the arrays of `ground`, and rows of modules that have the capacity of `plant`."""
    west, south, east, north = plant.bounds
    row_south, pitch = np.linspace(south, north, PLANT_ROW_COUNT, endpoint=False, retstep=True)
    rows = shapely.box(west, row_south, east, row_south + pitch * SITE_KWP_PER_M2 / KWP_PER_M2)
    arrays = np.append(ground.arrays, rows)
    is_old = np.append(ground.is_old, [True] * len(rows))
    fields = pd.DataFrame({"area_m2": compute_area_m2(arrays), "before": is_old})
    write_layer(path, fields, wkbs.from_shapely(arrays))


def _sample_unmapped_farms(
    world: World, within: shapely.Geometry, rng: np.random.Generator
) -> GeometryArray:
    arrays = sample_farm_arrays(BOX, shapely.box(*world.roofs.bounds.T), FARM_ARRAY_COUNT, rng)
    return np.asarray(arrays[shapely.contains(within, arrays)])


def _compute_truth(
    world: World,
    seed: int,
    false_footprints: int,
    is_late: BoolArray,
    is_new: BoolArray,
    plant: shapely.Polygon,
    farms: GeometryArray,
) -> Truth:
    roofs_m2 = float(world.panel_area_m2.sum())
    rooftop_mwp = roofs_m2 * KWP_PER_M2 / 1000
    farms_m2 = float(compute_area_m2(farms).sum())
    ground_mwp = (compute_area_m2(plant) * SITE_KWP_PER_M2 + farms_m2 * KWP_PER_M2) / 1000
    added_m2 = float(world.panel_area_m2[is_new].sum())
    cells = sum_pv_area_by_cell(world)
    return Truth(
        simulated=True,
        seed=seed,
        buildings=len(world.roofs) + false_footprints,
        false_footprints=false_footprints,
        late_installations=int(is_late.sum()),
        installations=len(world.roof_index),
        pv_area_m2=roofs_m2,
        off_footprint_m2=farms_m2,
        mwp=rooftop_mwp + ground_mwp,
        rooftop_mwp=rooftop_mwp,
        ground_mwp=ground_mwp,
        pv_area_m2_by_cell={format_cell_name(key): m2 for key, m2 in cells.items()},
        growth=TrueGrowth(
            before_date=BASELINE_DATES[1],
            date=DATES[1],
            added_m2=added_m2,
            added_mwp=added_m2 * KWP_PER_M2 / 1000,
            percent=100 * added_m2 / (roofs_m2 - added_m2),
        ),
    )


def _create_study(
    directory: Path, seed: int, quadrats: GeometryArray, frame_size: int, pv: list[TaggedFeature]
) -> None:
    """Create the study with `quadrats`, declared, as a random sample of `frame_size` squares."""
    study = Study.create(
        directory,
        "Demo province (simulated)",
        simulated_seed=seed,
        imagery_sources=[_describe_imagery(DATES[1])],
        baseline_source=_describe_imagery(BASELINE_DATES[1]),
        scenes_from=writers.YEAR_START,
        region_titles={"regions": "Districts", "regions-2": "Feeder areas"},
        capacity={"kwh_per_kwp": 1500, "place": "a simulated province", "author": "the demo"},
        **_INPUTS,
    )
    probability = QUADRAT_COUNT / frame_size
    with study.database.open() as transaction:
        transaction.change_labels(pv)
        for n, boundary in enumerate(quadrats, 1):
            quadrat_id = transaction.add_quadrat(boundary, f"Demo {n:02d}", probability, seed=seed)
            imagery_date = (BASELINE_DATES if n <= STALE_QUADRAT_COUNT else DATES)[1]
            declaration = Declaration("simulation", DATES[1], "simulated", imagery_date)
            transaction.declare_quadrat(quadrat_id, declaration)


def _draw_review(directory: Path, seed: int, progress: Progress) -> Review:
    """Draw the review from the footprints, since the demo has no model yet."""
    output, buildings = directory / REVIEW_DIRECTORY, directory / _INPUTS["buildings"]
    pv = Study.open(directory).layer("pv")
    options = DrawReviewOptions(
        output=output, buildings=buildings, pv=pv, roofs=FOOTPRINT_REVIEW_ROOFS, seed=seed
    )
    draw_sample(options, replace(progress, say=SILENT.say))
    Review.open(output).update_settings(simulated=True, inputs={"buildings": "../buildings.gpkg"})
    return Review.open(output)


def _locate_cloud(quadrats: GeometryArray) -> tuple[float, float]:
    """Return the point in the dense south that is farthest from `quadrats`."""
    lon, lat = np.meshgrid(np.linspace(73.03, 73.17, 15), np.linspace(30.53, 30.57, 5))
    distance = shapely.distance(shapely.points(lon, lat), shapely.union_all(quadrats))
    return float(lon.flat[distance.argmax()]), float(lat.flat[distance.argmax()])


def _describe_imagery(day: str) -> dict[str, object]:
    source = ImagerySource(
        IMAGERY_NAME,
        SourceType.SIMULATED,
        TRUE_PV_FILE,
        LicenceClass.OPEN,
        coverage=shapely.box(*BOX),
        first_date=day,
        last_date=day,
        provider_options=(("layers", "before"),) if day == BASELINE_DATES[1] else (),
    )
    return source.to_document()
