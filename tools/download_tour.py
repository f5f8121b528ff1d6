"""Runs inside QGIS, from benchmarks.compositing: measures GUI latency during a download."""

import json
import os

import shapely
from driving import IMAGES, open_dock, start_tour, time_action


def run_tour():
    dock = open_dock()
    area = shapely.box(*json.loads(os.environ["EARTHPV_BOX"]))

    def download(progress):
        from earthpv_qgis import build_composite

        season = "2026-01-01", "2026-01-31"
        catalogue = os.environ["EARTHPV_CATALOGUE"]
        return build_composite(
            area, *season, IMAGES / "dock", catalogue=catalogue, progress=progress
        )

    def print_size(manifest):
        print(f"{manifest['downloaded_bytes'] / 1e6:,.0f} MB in the dock", flush=True)

    time_action(dock, "download", lambda: dock.jobs.start_task("Downloading", download, print_size))


start_tour(run_tour)
