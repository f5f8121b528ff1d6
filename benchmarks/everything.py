"""Times every algorithm through each interface on a small and a large input, and unusual formats.

The large study has ten times the demo's buildings. All inputs are simulated, except Bengaluru's
footprints, which lie on a simulated image.
"""

import argparse
import subprocess
import sys
import time
from itertools import count
from unittest.mock import patch

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import shapely
from qgis.core import QgsApplication
from rasterio.transform import Affine

from benchmarks import real
from benchmarks.command_line import parse_options
from benchmarks.data import cache_dataset, open_scratch
from benchmarks.session import install_plugin, start_qgis
from earthpv_qgis.imagery.bands import BANDS
from earthpv_qgis.simulation import demo
from earthpv_qgis.simulation.scene import PANEL
from earthpv_qgis.study.quadrat_files import export_quadrats
from earthpv_qgis.study.study import Study
from earthpv_qgis.workflows.demo import create_demo
from earthpv_qgis.workflows.study.run import run_study
from earthpv_qgis.workflows.train import train
from tests.aerial import write_chips, write_orthophoto
from tests.helpers import UTM, add_verdict_tags, write_raster
from tests.scenes import write_scene
from tests.writers import shrink_workloads

SECTIONS = "formats", "toolbox", "qgis_process", "large"
SLOW_TRAININGS = "trainchange", "trainlandcover", "shiftbenchmark"
TINY_SCALE = 0.2


def add_inputs(directory, scale):
    """Run the demo study in `directory`, and add the other algorithms' inputs at its `scale`."""
    study, rng = Study.open(directory), np.random.default_rng(0)
    run_study(study)
    export_quadrats(study, directory / "shared.geojson")
    quadrats = gpd.read_file(study.database.path, layer="quadrats")
    quadrats[: min(10, len(quadrats) // 2)].to_file(directory / "few.gpkg")
    buildings = gpd.read_file(directory / "buildings.gpkg", use_arrow=True)
    buildings.to_parquet(directory / "buildings.parquet", write_covering_bbox=True)
    inputs = study.layer("pv"), directory / "buildings.gpkg", directory / "composites"
    train(directory / "few.gpkg", *inputs, directory / "few", ablation=False)
    gpd.GeoSeries([shapely.box(*quadrats.total_bounds)], crs=4326).to_file(directory / "area.gpkg")
    with rasterio.open(min((directory / "composites").glob("*.tif"))) as file:
        image, corner = file.read(), (file.transform.c, file.transform.f)
    side = min(round(316 * scale**0.5), *image.shape[1:])
    for day in range(1, 13):
        write_scene(
            directory / "season",
            f"2025-01-{day:02d}",
            image[:, :side, :side],
            np.full((side, side), 4),
            UTM,
            *corner,
        )
    for index in range(3):
        before = image[:, : side // 3, side // 3 * index :][..., : side // 3] / 1e4
        truth = real.insert_patches(after := before.copy(), PANEL[None], round(20 * scale), rng)
        for name, values in (
            ("before", before * 1e4),
            ("after", after * 1e4),
            ("change", truth[None]),
        ):
            path = directory / "pairs" / str(index) / f"{name}.tif"
            write_raster(path, values.astype("u2"), None if name == "change" else BANDS)
    write_chips(directory / "chips", max(30, round(30 * scale)))
    roofs = buildings[: round(100 * scale)].to_crs(UTM)
    x, y = np.divmod(np.arange(len(roofs)), 30)
    roofs.geometry = [
        shapely.affinity.translate(
            r, corner[0] + 30 * i - r.centroid.x, corner[1] + 30 * j - r.centroid.y
        )
        for r, i, j in zip(roofs.geometry, x, y, strict=True)
    ]
    roofs.to_file(directory / "street.gpkg")
    write_orthophoto(
        directory / "ortho.tif", list(roofs.geometry), list(roofs.centroid[::3].buffer(2)), 0.2, UTM
    )


@cache_dataset
def build_small_study(directory, tiny=False):
    create_demo(directory)
    add_inputs(directory, TINY_SCALE if tiny else 1)


@cache_dataset
def build_large_study(directory):
    counts = 1.11 * np.tile(demo.BUILDING_COUNTS, (3, 3))
    with patch.multiple(
        demo, BOX=(73.0, 30.5, 73.9, 31.1), BUILDING_COUNTS=counts, QUADRAT_COUNT=300
    ):
        create_demo(directory)
    add_inputs(directory, 10)


def write_format_variants(directory, small_study, large_study):
    """Save the inputs of `small_study` in other formats, and those of `large_study` as mosaics."""
    directory.mkdir(parents=True, exist_ok=True)
    roofs, source = gpd.read_file(small_study / "buildings.gpkg"), small_study / "composites"
    for name in ("b.shp", "b.geojson", "b.fgb"):
        roofs.to_file(directory / name)
    roofs.to_crs(UTM).to_parquet(directory / "utm.parquet")
    for path in source.glob("*.tif"):
        with rasterio.open(path) as file:
            values, grid = file.read(), file.transform
        write_raster(directory / "striped" / path.name, values, transform=grid, compress="lzw")
        write_raster(
            directory / "float" / path.name,
            values / np.float32(1e4),
            transform=grid,
            compress="deflate",
            tiled=True,
        )
    subprocess.check_call(
        [
            "gdalbuildvrt",
            "-q",
            directory / "all.vrt",
            *(large_study / "composites").glob("*.tif"),
        ]
    )
    for name, tiled in (("mosaic", True), ("striped-mosaic", False)):
        rasterio.shutil.copy(
            directory / "all.vrt",
            directory / f"{name}.tif",
            driver="GTiff",
            tiled=tiled,
            compress="deflate",
            zlevel=1,
            predictor=2,
            bigtiff=True,
        )


def write_bengaluru(directory, study):
    """Save Bengaluru's footprints over repeated pixels of `study`."""
    with rasterio.open(min((study / "composites").glob("*.tif"))) as file:
        values = file.read()
    city = gpd.read_parquet(next((real.DATA / "footprints").glob("*engaluru*")))
    west, south, east, north = city.to_crs(UTM).total_bounds
    tiled = np.tile(values, (1, int(north - south) // 9000 + 1, int(east - west) // 9000 + 1))
    grid = Affine(10, 0, west - 50, 0, -10, north + 50)
    write_raster(directory / "bengaluru.tif", tiled, transform=grid, compress="deflate", tiled=True)
    city.to_parquet(directory / "bengaluru.parquet")


@cache_dataset
def build_format_variants(directory):
    write_format_variants(directory, build_small_study(), build_large_study())
    if real.DATA.exists():
        write_bengaluru(directory, build_small_study())


def get_parameters(study, scale, output_directory):
    """Return each algorithm's parameters for `study`. Later ones read earlier ones' outputs."""
    quadrats, pv = (f"{study}/study.gpkg|layername={name}" for name in ("quadrats", "pv"))
    imagery = dict(BUILDINGS=study / "buildings.gpkg", COMPOSITE_FOLDER=study / "composites")
    scored, model = (
        dict(SCORES=study / "scores", TRAINING=study / "training"),
        study / "training" / "model.json",
    )
    year = dict(START="2025-03-01", SCENES=study / "scenes")
    return {
        "createdemo": {} if scale <= 1 else None,
        "fetchbuildings": dict(
            AREA=study / "area.gpkg", ADDRESS=study / "buildings.parquet", COUNTRY="PAK"
        ),
        "buildcomposite": dict(
            AREA=study / "area.gpkg", START="2025-01-01", END="2025-02-01", SCENES=study / "season"
        ),
        "fetchsolar.gpkg": dict(AREA=study / "area.gpkg", FILE=study / "shared_pv.geojson"),
        "suggestquadrats.gpkg": dict(BUILDINGS=imagery["BUILDINGS"], QUADRATS=quadrats),
        "checkquadrats.gpkg": dict(QUADRATS=quadrats, PV=pv, BUILDINGS=imagery["BUILDINGS"]),
        "importquadrats": dict(INPUT=study / "shared.geojson"),
        "roofspectra.gpkg": imagery,
        "train": dict(QUADRATS=quadrats, PV=pv, **imagery),
        "scorelayer.gpkg": dict(**imagery, MODEL=model),
        "scoreregion": dict(**imagery, MODEL=model),
        "capacity": dict(**scored, PV=pv),
        "comparescores": dict(BEFORE=study / "scores", AFTER=output_directory / "scoreregion"),
        "drawreview": dict(**scored, PV=pv, ROOFS=round(600 * scale)),
        "importreview": dict(
            REVIEW=output_directory / "drawreview",
            FILES=[str(output_directory / "returned")],
            REVIEWER="simulated",
        ),
        "exportreview.geojson": dict(REVIEW=output_directory / "drawreview"),
        "compareweightings": dict(TRAINING=study / "few", QUADRATS=quadrats, PV=pv, **imagery),
        "exportleads.geojson": dict(**scored, PV=pv),
        "detectchange.tif": dict(
            BEFORE_FOLDER=study / "composites", AFTER_FOLDER=study / "composites"
        ),
        "trainchange": dict(PAIRS=study / "pairs", REFLECTANCE="scaled"),
        "auditlabels": dict(TRAINING=study / "training", BEFORE_FOLDER=study / "earlier"),
        "ndviseries.gpkg": dict(TRAINING=study / "training", PER_CLASS=round(600 * scale), **year),
        "trainlandcover": dict(SERIES=output_directory / "ndviseries.gpkg", LABEL_FIELD="label"),
        "explainlandcover.gpkg": dict(
            SERIES=output_directory / "ndviseries.gpkg", MODEL=output_directory / "trainlandcover"
        ),
        "trainaerial": dict(CHIPS=study / "chips", GSD=0.2),
        "scoreaerial.gpkg": dict(
            BUILDINGS=study / "street.gpkg",
            ORTHOPHOTO=study / "ortho.tif",
            MODEL=output_directory / "trainaerial",
        ),
        "shiftbenchmark": dict(CHIPS=study / "chips", GSD=0.2, SEEDS=1),
    }


def write_returned_batches(review, directory):
    directory.mkdir()
    for path in (review / "tiles").glob("*.osm"):
        verdicts = ["no", "yes", "no"] * 50
        (directory / path.name).write_text(
            add_verdict_tags(path.read_text("utf-8"), verdicts), "utf-8"
        )


def time_call(function, *arguments, **parameters):
    start = time.perf_counter()
    function(*arguments, **parameters)
    return time.perf_counter() - start


def time_algorithms(call, run, study, scale, output_directory, options):
    """Return the seconds that `call` takes for each selected algorithm; `run` is the Toolbox."""
    calls = get_parameters(study, scale, output_directory)
    provider = QgsApplication.processingRegistry().providerById("earthpv")
    names = {name.partition(".")[0]: name for name in calls}
    if missing := {algorithm.name() for algorithm in provider.algorithms()} - set(names):
        raise SystemExit(f"get_parameters lacks {', '.join(sorted(missing))}.")
    output_directory.mkdir()
    times = {}
    for algorithm, name in names.items():
        if calls[name] is None or algorithm not in (options.algorithms or names):
            continue
        output = {"OUTPUT": output_directory / name}
        if algorithm == "importreview":
            output = {}
            write_returned_batches(output_directory / "drawreview", output_directory / "returned")
        if not (options.skip_trainings and algorithm in SLOW_TRAININGS):
            times[algorithm] = time_call(call, algorithm, **calls[name], **output)
            print(
                f"{output_directory.name:<14}{algorithm:<20}{times[algorithm]:7.2f} s",
                file=sys.stderr,
            )
        elif algorithm == "trainlandcover":  # explainlandcover needs a model, however poor
            with pytest.MonkeyPatch.context() as monkeypatch:
                shrink_workloads(monkeypatch)
                run(algorithm, **calls[name], **output)
    return times


def time_formats(run, directory, small_study, large_study, temporary_directory):
    numbers = count()
    default_inputs, large_inputs = (
        dict(BUILDINGS=study / "buildings.gpkg", COMPOSITE_FOLDER=study / "composites")
        for study in (small_study, large_study)
    )
    cases = {"GeoPackage, tiled": default_inputs}
    cases |= {
        name: default_inputs | {"BUILDINGS": directory / name}
        for name in ("b.shp", "b.geojson", "b.fgb", "utm.parquet")
    }
    cases |= {
        name: default_inputs | {"COMPOSITE_FOLDER": directory / name}
        for name in ("striped", "float")
    }
    cases["10x, a file per cell"] = large_inputs
    for name in ("mosaic", "striped-mosaic"):
        cases[f"10x, {name}"] = dict(
            BUILDINGS=large_inputs["BUILDINGS"], COMPOSITE=directory / f"{name}.tif"
        )
    if (directory / "bengaluru.tif").exists():
        cases["Bengaluru"] = dict(
            BUILDINGS=directory / "bengaluru.parquet", COMPOSITE=directory / "bengaluru.tif"
        )
    for title, parameters in cases.items():
        parameters = parameters | {
            "MODEL": small_study / "training" / "model.json",
            "ALLOW_OTHER_RECIPE": True,
        }
        outputs = (
            ("scoreregion", ""),
            ("scorelayer", ".gpkg"),
            ("scorelayer", ".shp"),
            ("scorelayer", None),
        )
        times = [
            time_call(
                run,
                name,
                **parameters,
                OUTPUT="memory:"
                if suffix is None
                else temporary_directory / f"{next(numbers)}{suffix}",
            )
            for name, suffix in outputs[: 2 if "10x" in title else 4]
        ]
        print(
            f"{title:<22} region, layer to .gpkg, .shp, scratch:",
            *(f"{t:6.2f}" for t in times),
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", help="default: all; name those that they read too")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--skip-trainings", action="store_true", help=f"skip {SLOW_TRAININGS}")
    options = parse_options(parser, sections=["formats", "toolbox"], skip_trainings=True)
    run, table = start_qgis(), {}
    with open_scratch(options.tiny) as scratch, pytest.MonkeyPatch.context() as monkeypatch:
        if options.tiny:
            shrink_workloads(monkeypatch)
            monkeypatch.setattr(demo, "QUADRAT_COUNT", 6)
        small_study = build_small_study(scratch if options.tiny else None)
        for section in options.sections:
            if section == "formats" and options.tiny:
                write_format_variants(scratch / section, small_study, small_study)
                time_formats(run, scratch / section, small_study, small_study, scratch)
            elif section == "formats":
                time_formats(
                    run, build_format_variants(), small_study, build_large_study(), scratch
                )
            else:
                call = install_plugin(scratch) if section == "qgis_process" else run
                inputs = small_study, TINY_SCALE if options.tiny else 1
                if section == "large":
                    inputs = build_large_study(), 10
                table[section] = time_algorithms(call, run, *inputs, scratch / section, options)
    print(pd.DataFrame(table).round(2).to_string())


if __name__ == "__main__":
    main()
