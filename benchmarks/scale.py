"""Time and peak memory of scoring, drawing and estimating, from one large unsorted file.

The national mix is repeated eastwards. Each copy's rasters are hard links to the same files, which
a sidecar moves, so every one is still hashed, read and decompressed.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import time
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import shapely

from benchmarks import data
from benchmarks.command_line import parse_options
from benchmarks.reviewers import rate_review
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry import wkb
from earthpv_qgis.imagery.download_plan import build_coverage_request
from earthpv_qgis.storage.vector_layers import as_layer
from earthpv_qgis.storage.vector_writer import write_layer
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.fetching.buildings import fetch_buildings
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.score import score_region

PAKISTAN_BUILDINGS = 75.7e6
STEP_DEGREES = 0.5
FULL_EXTENT = shapely.box(73, 30, 123, 30.3)
MAPPED_PER_ROOF = 0.001
JOBS = (
    *("fetch buildings", "plan", "buildings.parquet", "buildings.gpkg", "another model"),
    *("capacity", "draw", "reviewed with PV", "draw, footprints", "reviewed, footprints"),
)
"""The last job finds the footprints that the one before it sorted in the user cache."""


def build_inputs(directory, mix, copies):
    rng = np.random.default_rng(0)
    shutil.copytree(mix / "training", directory / "training")
    (directory / "composites").mkdir()
    footprints = pq.read_table(mix / "buildings.parquet")["geometry"].combine_chunks()
    _, x, y, start = wkb.decode_rings(footprints)
    chunks = []
    for copy in range(copies):
        shift = copy * STEP_DEGREES
        chunks.append(wkb.encode_rings(x + shift, y, start))
        crs = pyproj.CRS(f"+proj=tmerc +lon_0={75 + shift} +k=0.9996 +x_0=500000 +datum=WGS84")
        for path in (mix / "composites").glob("*.tif"):
            target = directory / "composites" / f"{copy}_{path.name}"
            target.hardlink_to(path)
            sidecar = f"<PAMDataset><SRS>{escape(crs.to_wkt())}</SRS></PAMDataset>"
            Path(f"{target}.aux.xml").write_text(sidecar, "utf-8")
    footprints = pa.concat_arrays(chunks)
    footprints = footprints.take(rng.permutation(len(footprints)))
    for name in ("buildings.parquet", "buildings.gpkg"):
        write_layer(directory / name, pa.table({"n": np.arange(len(footprints))}), footprints)
    hosts = wkb.to_shapely(footprints[: int(len(footprints) * MAPPED_PER_ROOF)])
    panels = wkb.from_shapely(shapely.buffer(shapely.centroid(hosts), 3e-5, cap_style="square"))
    write_layer(
        directory / "pv.parquet", pd.DataFrame({"location": ["roof"] * len(panels)}), panels
    )


def run_job(name, directory, **sample_sizes):
    """Return the building count, seconds and peak memory of job `name`, in a process of its own."""
    training = directory / "training"
    scores = directory / "scores from buildings.parquet"
    roofs = {"scores": scores, "training": training}
    review = directory / "review"
    if "footprints" in name:
        roofs = {"buildings": directory / "buildings.parquet"}
        review = directory / "footprint review"
    if name.startswith("reviewed"):
        ids = pd.read_csv(review / "tiles" / "verdicts.csv")["earthpv:id"]
        rate_review(review, pd.Series(12.0, ids[::3]), np.random.default_rng(0))
    other_model = data.write_perturbed_model(training / "model.json", directory / "other.json")
    start = time.perf_counter()
    if name == "fetch buildings":
        source = str(directory / "buildings.parquet")
        count = fetch_buildings(FULL_EXTENT, directory / "fetched", address=source)["buildings"]
    elif name.startswith("buildings"):
        output = directory / f"scores from {name}"
        inputs = directory / name, directory / "composites", training / "model.json"
        result = score_region(*inputs, output)
        count = result["buildings"]
    elif name == "another model":
        inputs = directory / "buildings.gpkg", directory / "composites", other_model
        count = score_region(*inputs, directory / "scores from buildings.gpkg")["buildings"]
    elif name == "plan":
        build_coverage_request(FULL_EXTENT, as_layer(directory / "buildings.parquet"), SILENT)
        count = pq.read_metadata(directory / "buildings.parquet").num_rows
    elif name.startswith("draw"):
        count = draw_review(**roofs, output=review, **sample_sizes)["frame_roofs"]
    else:
        pv = directory / "pv.parquet" if name.endswith("PV") else None
        review = review if name.startswith("reviewed") else None
        summary = capacity(**roofs, output=directory / "capacity", pv=pv, review=review)
        count = summary["buildings"]["buildings"]
    seconds = time.perf_counter() - start
    return count, seconds, get_peak_memory_mb()


def get_peak_memory_mb():
    status = Path("/proc/self/status")
    if status.exists():  # on Linux getrusage would include the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_job(name, directory, tiny):
    if tiny:
        return run_job(name, directory, roofs=100, block_count=10)
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.scale", "--job", name, directory]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, nargs="+", default=[25])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parse_options(parser, copies=[1])
    if options.job:
        print(json.dumps(run_job(options.job[0], Path(options.job[1]), roofs=1500)))
        return
    for copies in options.copies:
        with data.open_scratch(options.tiny) as directory:
            mix = data.build_national_mix(directory if options.tiny else None)
            build_inputs(directory, mix, copies)
            for name in options.jobs:
                count, seconds, peak = measure_job(name, directory, options.tiny)
                print(
                    f"{12 * copies:4d} cells {count:10,d} buildings  {name:<22}{seconds:6.1f} s "
                    f"{count / seconds:11,.0f}/s {peak:5.0f} MB   "
                    f"Pakistan {PAKISTAN_BUILDINGS / count * seconds / 60:4.1f} min",
                    flush=True,
                )


if __name__ == "__main__":
    main()
