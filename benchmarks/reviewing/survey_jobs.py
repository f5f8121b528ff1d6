"""Repeated surveys of simulated reviewers in one version. Prints a record for each as JSON.

A survey through the public functions spends most of its time on files and reports. So the surveys
call the same draw, consensus and estimator in memory, and the first is repeated through the public
functions, which must give the same interval.
"""

import json
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from benchmarks.reviewing import model
from earthpv_qgis import capacity, draw_review, import_review

FALSE_ARRAY_M2, FALSE_ARRAY_CORNER_COUNT = 20, 3
"""A false yes traces Wallonia's median array."""
STAGES = "first look", "second look", "second look", "second look", "audit"
"""The stage of each round of ratings. Each round has a reviewer of its own."""


class PublicSurvey:
    """A survey through `draw_review`, its sheets, `import_review` and `capacity`."""

    def __init__(self, directory, buildings, is_baseline):
        self.directory, self.review, self.buildings = directory, directory / "review", buildings
        self.draw_options = {} if is_baseline else {"block_count": 0}

    def draw_roofs(self, roof_count, seed):
        options = {"roofs": roof_count, "seed": seed, **self.draw_options}
        draw_review(buildings=self.buildings, output=self.review, **options)
        return gpd.read_file(self.review / "review.gpkg", layer="roofs")

    def list_due_ids(self, stage):
        names = {"first look": "verdicts", "second look": "second-look", "audit": "audit"}
        path = self.review / "tiles" / f"{names[stage]}.csv"
        self.sheet = pd.read_csv(path) if path.exists() else pd.DataFrame({"earthpv:id": []})
        return self.sheet["earthpv:id"].to_numpy()

    def store_ratings(self, reviewer, verdict, pv_m2):
        path = self.directory / f"{reviewer}.csv"
        answers = {"earthpv:verdict": verdict, "earthpv:pv_m2": pv_m2}
        self.sheet.assign(**answers).to_csv(path, index=False)
        import_review(self.review, [path], reviewer, imagery="simulated")

    def estimate_area(self):
        options = {"buildings": self.buildings, "review": self.review}
        return capacity(output=self.directory / "capacity", **options)["pv_area_m2"]


def simulate_answers(roofs, is_audit, rng):
    """Return which of `roofs` get a yes, and their traced areas. An auditor's verdict is true."""
    has_pv = roofs.pv_m2.to_numpy() > 0
    error_rate = 0 if is_audit else np.where(has_pv, model.MISS_RATE, model.FALSE_YES_RATE)
    is_yes = has_pv ^ (rng.random(len(roofs)) < error_rate)
    factor = rng.normal(1, model.TRACING_SD, len(roofs)).clip(0.8, 1.2)
    return is_yes, (np.where(has_pv, roofs.pv_m2, FALSE_ARRAY_M2) * factor).round(1)


def run_survey(survey, roofs, is_baseline, roof_count, seed):
    """Draw `roof_count` of `roofs`, give every rating that the review asks for, and estimate."""
    rng, sample = np.random.default_rng(seed), survey.draw_roofs(roof_count, seed)
    points = shapely.point_on_surface(np.asarray(sample.geometry))
    matches = roofs.sindex.query(points, "within")
    row_by_id = pd.Series(matches[1], sample.building_id.to_numpy()[matches[0]])
    row_by_id = row_by_id[~row_by_id.index.duplicated()]
    corner_count = np.where(roofs.pv_m2 > 0, roofs.corner_count, FALSE_ARRAY_CORNER_COUNT)
    has_trace, workloads = np.zeros(len(roofs), bool), Counter()
    for index, stage in enumerate(STAGES[:-1] if is_baseline else STAGES):
        is_yes, pv_m2 = simulate_answers(roofs, stage == "audit", rng)
        if not len(ids := survey.list_due_ids(stage)):
            continue
        rows = row_by_id[ids].to_numpy()
        is_traced = (is_yes & (~has_trace | is_baseline | (stage == "audit")))[rows]
        has_trace[rows[is_traced]] = True
        verdict = np.where(is_yes[rows], "yes", "no")
        areas_m2 = np.where(is_traced, pv_m2[rows], np.nan)
        survey.store_ratings(f"reviewer {index}", verdict=verdict, pv_m2=areas_m2)
        workload = {
            "rating_count": len(rows),
            "look_count": roofs.look_count.to_numpy()[rows].sum(),
            "corner_count": corner_count[rows[is_traced]].sum(),
        }
        for name, count in workload.items():
            workloads[f"{stage}/{name}"] += int(count)
    return {"roof_count": roof_count, **survey.estimate_area(), **workloads}


def run_surveys(buildings, reference, is_baseline, draws):
    """Return the record of a survey for each roof count and seed of `draws`."""
    roofs = gpd.read_parquet(reference)
    module = import_module(f"{__package__}.{'baseline' if is_baseline else 'current'}_survey")
    with tempfile.TemporaryDirectory() as directory:
        public = PublicSurvey(Path(directory), buildings, is_baseline)
        expected = run_survey(public, roofs, is_baseline, *draws[0])
        with module.open_survey(buildings, public.review) as survey:
            records = [run_survey(survey, roofs, is_baseline, *draw) for draw in draws]
    pd.testing.assert_series_equal(pd.Series(records[0]), pd.Series(expected), rtol=1e-4)
    return records


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with redirect_stdout(None), redirect_stderr(None):
        result = run_surveys(**json.loads(sys.argv[1]))
    print(json.dumps(result))
