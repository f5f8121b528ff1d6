"""Compositing 64 and 256 cells from a loopback server, beside odc-stac and the first release."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import rasterio

from benchmarks.command_line import parse_options
from benchmarks.commits import FIRST_RELEASE, ROOT, export_commit, run_in_tree
from benchmarks.tiles import (
    PROVINCE,
    REGION,
    get_tile_path,
    make_handler,
    write_tiles,
    zone_edge_tiles,
)
from earthpv_qgis.geometry.cells import list_cells_in_box
from tests.servers import Server

PARTS = "bytes", "province", "odc", "link", "slow", "memory", "window"
LATENCY_S = 0.15
VILLAGE = (71.66, 30.09, 71.67, 30.1)
SEAM = (71.9, 29.7, 72.1, 29.9)
"""Four cells where all the tiles meet, which take the most memory."""


def run_job(tiles, kind, days, tree=ROOT, link=None, **arguments):
    """Run one job on the directory `tiles`, and return its measurements and traffic."""
    with closing(Server(make_handler(tiles, days), LATENCY_S if link else 0, link)) as server:
        job = run_in_tree(
            tree, "benchmarks.compositing_jobs", kind=kind, url=server.url, **arguments
        )
    return job | {"bytes": server.bytes_sent, "requests": server.requests}


def print_result(name, job, *remarks):
    print(
        f"{name:<30}{job['seconds']:6.1f} s{job['cpu_s']:6.1f} s CPU{job['bytes'] / 1e6:7,.0f} MB"
        f"{job['peak_gb']:5.2f} GB peak, longest pause {job['pause_s'] * 1e3:.0f} ms, "
        f"load {os.getloadavg()[0]:.1f}",
        *(f"\n    {remark}" for remark in remarks),
        flush=True,
    )


def count_distinct_bytes(tiles, requests):
    """Return the size, by GDAL's index, of the blocks whose midpoint any of `requests` covers."""
    ranges = defaultdict(list)
    for request in requests:
        if "Range" in request.headers:
            ranges[request.path].append([*map(int, re.findall(r"\d+", request.headers["Range"]))])
    total = 0
    for path, spans in ranges.items():
        with rasterio.open(get_tile_path(tiles, path)) as file:
            for (row, column), _ in file.block_windows():
                offset, size = (
                    int(file.get_tag_item(f"BLOCK_{name}_{column}_{row}", "TIFF", 1) or 0)
                    for name in ("OFFSET", "SIZE")
                )
                total += size * any(first <= offset + size // 2 <= last for first, last in spans)
    return total


def count_differing_pixels(directory, other):
    paths = sorted(directory.glob("*.tif"))
    assert [path.name for path in paths] == sorted(path.name for path in other.glob("*.tif"))
    count = 0
    for path in paths:
        with rasterio.open(path) as one, rasterio.open(other / path.name) as two:
            count += np.count_nonzero(one.read() != two.read())
    return count


def run_first_release(tiles, directory, days, box):
    tree = export_commit(FIRST_RELEASE)
    return run_job(tiles, "earthpv", days, tree, box=box, output=directory / "old")


def compare_bytes(tiles, directory, old, ours):
    difference_count = count_differing_pixels(directory / "ours", directory / "old")
    needed = count_distinct_bytes(tiles, old["requests"])
    print_result(
        f"commit {FIRST_RELEASE}",
        old,
        f"{old['bytes'] / ours['bytes']:.2f} times our bytes (target: at least 3)",
        f"its distinct blocks hold {needed / 1e6:,.0f} MB; we fetch {ours['bytes'] / needed:.3f} "
        "times that (target: at most 1.15)",
        f"{difference_count:,} values differ from ours",
    )


def run_province(tiles, directory):
    """Measure 256 cells: fewer blocks lie on the edge of a larger area, so it saves more."""
    directory.mkdir()
    ours = run_job(tiles, "earthpv", 1, box=PROVINCE, output=directory / "ours")
    print_result("256 cells of 1 day", ours)
    compare_bytes(tiles, directory, run_first_release(tiles, directory, 1, PROVINCE), ours)


def run_in_window(tiles, directory, days):
    """Run the installed plugin in a real QGIS window, which needs Xvfb."""
    with closing(Server(make_handler(tiles, days), 0, None)) as server:
        variables = {"EARTHPV_CATALOGUE": server.url, "EARTHPV_BOX": json.dumps(REGION)}
        tour = [sys.executable, "-m", "tools.screenshots", directory, "download_tour"]
        subprocess.run(["xvfb-run", "-a", *tour], env=os.environ | variables, cwd=ROOT, check=True)


def main(directory, parts, days, chunks, tiny):
    if tiny:
        write_tiles(tiles := directory / "tiles", region := VILLAGE)
    else:
        tiles, region = zone_edge_tiles(), REGION
    # These wait on a link, or are not timed, so they may share the machine.
    with ThreadPoolExecutor(2) as background:
        if "slow" in parts:
            arguments = dict(link=2e6, box=VILLAGE, output=directory / "slow")
            slow = background.submit(run_job, tiles, "earthpv", days, **arguments)
        if "link" in parts:
            job = run_job(tiles, "earthpv", 1, link=50e6, box=REGION, output=directory / "link")
            utilisation = job["bytes"] * 8 / 50e6 / job["seconds"]
            print_result(
                "50 Mbit/s, 64 cells of 1 day",
                job,
                f"{utilisation:.0%} of the link (target: at least 85%)",
            )
        if "bytes" in parts:
            old = background.submit(run_first_release, tiles, directory, days, region)
        if "memory" in parts:
            print_result(
                "4 cells of 12 days",
                run_job(tiles, "earthpv", 12, box=SEAM, output=directory / "seam"),
            )
        if "slow" in parts:
            print_result("2 Mbit/s, a village", slow.result())
    if {"bytes", "odc"} & set(parts):
        ours = run_job(tiles, "earthpv", days, box=region, output=directory / "ours")
        print_result(
            f"{len(list_cells_in_box(region))} cells of {days} days",
            ours,
            f"{ours['estimated_bytes'] / 1e6:,.0f} MB were predicted",
        )
    if "bytes" in parts:
        compare_bytes(tiles, directory, old.result(), ours)
    if "window" in parts:
        run_in_window(tiles, directory, days)
    if "province" in parts:
        run_province(tiles, directory / "province")
    for chunk in chunks if "odc" in parts else ():
        job = run_job(tiles, "odc", days, box=region, chunk=chunk)
        print_result(
            f"odc-stac, chunks of {chunk}",
            job,
            f"{job['seconds'] / ours['seconds']:.1f} times our time (target: at least 2), "
            f"{job['cpu_s'] / ours['cpu_s']:.1f} times our CPU",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--days", type=int, default=2, help="a full season has 12")
    parser.add_argument("--chunks", nargs="+", type=int, default=[3072, 10240], help="for odc-stac")
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory), **vars(parse_options(parser, parts=["bytes"], days=1)))
