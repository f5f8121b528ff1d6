"""Results of the main jobs on `data/study-format-2.zip`, through documented names only.

`data/study-format-2-results.json` is the output of `compute_results` at commit a712b3d, which
stored that simulated study.
"""

import json
import shutil

import geopandas as gpd
import pandas as pd

import earthpv_qgis as earthpv

VERDICT, AREA = "earthpv:verdict", "earthpv:pv_m2"


def describe_table(table):
    """Return the row count, and two checksums of each numeric column: plain and by row number."""
    numbers = table.select_dtypes(["number", "bool"]).astype(float).reset_index(drop=True)
    return {
        "row_count": len(table),
        "columns": list(table.columns),
        "sums": numbers.sum().to_dict(),
        "sums_by_row_number": numbers.mul(numbers.index + 1, axis=0).sum().to_dict(),
    }


def describe_capacity(directory):
    layers = {path.name: describe_table(gpd.read_file(path)) for path in directory.glob("*.gpkg")}
    return {"summary": json.loads((directory / "summary.json").read_text("utf-8")), **layers}


def fill_in_sheet(path):
    """Give every seventh roof panels, and call every fiftieth unclear."""
    sheet = pd.read_csv(path, dtype=str).assign(**{VERDICT: "no"})
    sheet.loc[::7, [VERDICT, AREA]] = "yes", "12.5"
    sheet.loc[3::50, [VERDICT, AREA]] = "unclear", ""
    sheet.to_csv(path, index=False)


def compute_results(study_directory, output_directory):
    """Train, score, extend the review and estimate again, and return each result by name."""
    study = earthpv.Study.open(study_directory)
    quiet = {"progress": earthpv.Progress()}
    pv, review = study.layer("pv"), study_directory / "review-1"
    buildings, imagery = study_directory / "buildings.gpkg", study_directory / "composites"
    training, scores = output_directory / "training", output_directory / "scores"
    results = {}

    def estimate(name, **options):
        earthpv.capacity(output=output_directory / name, pv=pv, **options, **quiet)
        results[name] = describe_capacity(output_directory / name)

    quadrats = study.layer("quadrats")
    results["training"] = earthpv.train(
        quadrats, pv, buildings, imagery, training, review=review, **quiet
    )
    earthpv.score_region(buildings, imagery, training / "model.json", scores, **quiet)
    cells = pd.concat(map(gpd.read_parquet, sorted(scores.glob("*.parquet"))))
    results["scores"] = describe_table(cells.sort_values("building_id"))

    scored = {"scores": scores, "training": training}
    estimate("quadrats", **scored, weighting="threshold", dedup="subtract")
    estimate("footprints", buildings=buildings, review=review, kwp_range=(0.17, 0.21))

    extended = shutil.copytree(review, output_directory / "review")
    earthpv.draw_review(**scored, output=extended, extend=extended, pv=pv, roofs=150, **quiet)
    roofs = gpd.read_file(extended / "review.gpkg", layer="roofs")
    results["sample"] = describe_table(roofs) | {"last_ids": roofs.building_id[-20:].tolist()}
    sheet = extended / "tiles" / "verdicts.csv"
    fill_in_sheet(sheet)
    results["import"] = earthpv.import_review(extended, [sheet], "Simulated validator 9", **quiet)
    estimate("extended", **scored, review=extended, per_building=True)

    shutil.rmtree(study_directory / "capacity")
    earthpv.run_study(study, **quiet)
    results["study"] = describe_capacity(study_directory / "capacity")
    return results
