"""One implementation for benchmarks.compositing, in a subprocess. Prints measurements as JSON.

Its `earthpv_qgis` may be an earlier commit's.
"""

import json
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rasterio  # noqa: F401  # before pyarrow
import requests
import shapely

SEASON = "2026-01-01", "2026-01-31"


def make_earthpv_job(url, box, output, **options):
    from earthpv_qgis.workflows.fetching.composite import build_composite

    area = shapely.box(*box)
    return lambda: build_composite(area, *SEASON, output, catalogue=url, **options)


def make_odc_job(url, box, chunk):
    """Only load the region. Nothing is masked, composited, kept or written."""
    import odc.stac
    import pystac

    def job():
        features = requests.post(f"{url}/search", json={}, timeout=60).json()["features"]
        items = [pystac.Item.from_dict(item) for item in features]
        for asset in (asset for item in items for asset in item.assets.values()):
            asset.href = url + asset.href
        odc.stac.configure_rio(cloud_defaults=True)
        cube = odc.stac.load(
            items,
            bbox=box,
            crs="EPSG:32642",
            resolution=10,
            resampling={"*": "bilinear", "scl": "nearest"},
            groupby="solar_day",
            chunks={"x": chunk, "y": chunk},
        )
        cube.max().compute(num_workers=4)

    return job


def get_peak_memory_gb():
    status = Path("/proc/self/status")
    if status.exists():  # on Linux getrusage would include the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


def measure_job(job):
    """Time `job` beside a thread that wakes every 5 ms, as a GUI event loop does."""
    start = last_wake = time.perf_counter()
    cpu_s = time.process_time()
    pause_s = 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(job)
        while not future.done():
            time.sleep(0.005)
            pause_s = max(pause_s, time.perf_counter() - last_wake)
            last_wake = time.perf_counter()
    return {
        "seconds": time.perf_counter() - start,
        "cpu_s": time.process_time() - cpu_s,
        "pause_s": pause_s,
        "peak_gb": get_peak_memory_gb(),
        "estimated_bytes": (future.result() or {}).get("estimated_bytes"),
    }


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    make = {"earthpv": make_earthpv_job, "odc": make_odc_job}[arguments.pop("kind")]
    print(json.dumps(measure_job(make(**arguments))))
