"""Drawing a review, importing its response files, and its summary statistics."""

import json
import re

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import cohen_kappa_score

from earthpv_qgis.core.errors import InputError
from earthpv_qgis.survey import agreement
from earthpv_qgis.survey.clients.batch_files import read_response_file
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.reviews.review import import_review
from earthpv_qgis.workflows.train import train
from tests.helpers import add_verdict_tags, read_scores, record_verdicts


def test_the_sample_is_seeded_nested_and_blind(town, review, run, tmp_path):
    parameters = dict(SCORES=town.scores, TRAINING=town.training, ROOFS=50)
    for seed in (1, 2):
        run("drawreview", **parameters, SEED=seed, OUTPUT=tmp_path / str(seed))
    same, other = (Review.open(tmp_path / name).roofs.building_id.tolist() for name in "12")
    assert same == review.roofs.building_id[:50].tolist() != other
    assert set(review.roofs.building_id) <= set(read_scores(town.scores).building_id)
    points = shapely.point_on_surface(review.roofs.geometry)
    is_control = shapely.within(points, shapely.union_all(town.boundaries))
    assert (
        0.03 < is_control.mean() < 0.11 and (review.roofs.known_pv_m2.notna() == is_control).all()
    )
    assert (review.roofs.p_roofclf < review.settings.threshold).any()
    batch_xml = (review.directory / "tiles" / "batch-01.osm").read_text()
    assert 'upload="never"' in batch_xml and batch_xml.count("earthpv:id") == 150
    assert "score" not in batch_xml and "known" not in batch_xml
    assert "yard" in (review.directory / "tiles" / "READ-ME.html").read_text("utf-8")


def test_random_cells_show_all_flagged_roofs_and_give_no_total(town, tmp_path, monkeypatch):
    monkeypatch.setattr("earthpv_qgis.survey.cell_sampling.MAX_CELL_BATCH_SIZE", 300)
    monkeypatch.setattr("earthpv_qgis.classifier.applicability.DENSITY_MARGIN", 1000)
    settings = draw_review(
        town.scores, town.training, tmp_path / "r", pv=town.pv, design="cells", cells=1
    )
    roofs, scores = Review.open(tmp_path / "r").roofs, read_scores(town.scores)
    scores = scores[~scores.representative_point().within(shapely.union_all(town.boundaries))]
    flagged = scores[(scores.cell == roofs.cell[0]) & (scores.p_roofclf >= settings["threshold"])]
    assert set(roofs.building_id) == set(flagged.building_id)
    assert roofs.tile.value_counts().max() <= 300
    assert 0.05 < roofs.osm_match.mean() < 0.3
    assert "earthpv:sppi" in (tmp_path / "r" / "tiles" / f"{roofs.tile[0]}.osm").read_text()
    with pytest.raises(InputError, match="not a capacity sample"):
        capacity(town.scores, town.training, tmp_path / "out", review=tmp_path / "r")


def test_a_review_is_never_overwritten(town, review):
    with pytest.raises(InputError, match="holds another review"):
        draw_review(town.scores, town.training, review.directory, seed=9)


def test_a_batch_saved_by_josm_is_imported(review, run, tmp_path):
    ids = review.roofs.building_id
    text = add_verdict_tags(
        (review.directory / "tiles" / "batch-01.osm").read_text(),
        ["Yes ", "NO", "bright roof", "yes", "yes"],
    )
    ways = re.findall("<way .*</way>", text)
    copies = ways[0].replace('id="-1"', 'id="-900"', 1) + ways[4].replace(
        'id="-5"', 'id="-901"', 1
    ).replace('"yes"', '"no"')
    text = text.replace(ways[3], ways[3].replace("<way ", "<way action='delete' ")).replace(
        "</osm>", copies + "</osm>"
    )
    (tmp_path / "back.osm").write_text(text.replace('"-', '"-77').replace('lat="30.', 'lat="31.'))
    for _ in range(2):
        run(
            "importreview",
            REVIEW=review.directory,
            FILES=[str(tmp_path / "back.osm")],
            REVIEWER="one",
        )
        assert review.read_ratings().set_index("building_id").verdict.to_dict() == {
            ids[0]: "yes",
            ids[1]: "no",
            ids[2]: "bright_roof",
        }
    assert gpd.read_file(review.directory / "bright_roofs.gpkg").building_id.tolist() == [ids[2]]
    record_verdicts(review, ["unclear"], "One")
    import_review(review.directory, [tmp_path / "back.osm"], "one")
    assert review.read_ratings().verdict.tolist() == ["unclear", "no", "bright_roof"]


@pytest.mark.parametrize("form", ["geojson", "semicolons"])
def test_geojson_and_spreadsheets_are_imported(review, tmp_path, form):
    a, b = review.roofs.building_id[:2]
    path = tmp_path / ("a.geojson" if form == "geojson" else "a.csv")
    features = [
        {"properties": {"earthpv:id": roof, "earthpv:verdict": verdict}}
        for roof, verdict in ((a, "yes"), (b, "No"))
    ]
    sheet = "\ufeffMy review;;\r\n\r\nEarthPV:ID ; Verdict;Note\r\n"
    sheet += f"{a};YES;=1+1\r\n;;\r\n{b.upper()}; no\r\n"
    path.write_text(json.dumps({"features": features}) if form == "geojson" else sheet, "utf-8")
    import_review(review.directory, [path], "=cmd")
    assert review.read_ratings().verdict.tolist() == ["yes", "no"]
    log = (review.directory / "validation_log.csv").read_text("utf-8")
    assert log.startswith(
        "\ufeffdate,reviewer,cell,seed,threshold,n_real,n_false_positive,n_unclear,notes\n"
    )
    assert ",=" not in log and ",'=cmd," in log


def test_another_draw_or_an_unknown_verdict_imports_nothing(town, review, tmp_path):
    draw_review(town.scores, town.training, tmp_path / "other", roofs=1, seed=7)
    good = add_verdict_tags((review.directory / "tiles" / "batch-01.osm").read_text(), ["yes"])
    foreign = add_verdict_tags((tmp_path / "other" / "tiles" / "batch-01.osm").read_text(), ["yes"])
    (tmp_path / "good.osm").write_text(good)
    for text, message in (
        (foreign, "another draw"),
        (good.replace('"yes"', '"maybe"'), "'maybe'"),
        (good[:900], "not complete"),
    ):
        (tmp_path / "bad.osm").write_text(text)
        with pytest.raises(InputError, match=message):
            import_review(review.directory, [tmp_path / "good.osm", tmp_path / "bad.osm"], "one")
    assert review.read_ratings().empty


@given(
    st.sampled_from(["a.osm", "a.csv", "a.geojson"]),
    st.lists(
        st.sampled_from(
            [
                "<osm>",
                "</osm>",
                "<way id='1'>",
                "<way>",
                "</way>",
                "<tag k='earthpv:id' v='b1'/>",
                "id,verdict",
                "\n",
                ",",
                '"',
                "yes",
                '{"features":',
                "[",
                "]",
                "}",
                '{"properties":',
                "null",
                "1",
                "\x00",
            ]
        ),
        max_size=9,
    ),
)
def test_any_file_is_read_or_rejected_with_its_name(tmp_path_factory, name, fragments):
    path = tmp_path_factory.mktemp("any") / name
    path.write_text("".join(fragments))
    try:
        assert read_response_file(path).rows or name == "a.csv"
    except InputError as error:
        assert name in str(error)


def test_agreement_equals_cohens_kappa(review):
    one, two = np.random.default_rng(0).choice(["yes", "no", "unclear"], (2, 60))
    two[:30] = one[:30]
    record_verdicts(review, one)
    record_verdicts(review, two, "two")
    assert agreement.compute_kappa(review.read_ratings())["kappa"] == pytest.approx(
        cohen_kappa_score(one, two)
    )


def test_precision_has_a_wilson_interval():
    roofs = pd.DataFrame(
        {"verdict": ["yes"] * 7 + ["no"] * 13 + ["unclear"], "weight": 3.0, "cluster": range(21)}
    )
    actual, expected = (
        agreement.estimate_pv_proportion(roofs),
        binomtest(7, 20).proportion_ci(0.9, "wilson"),
    )
    assert [actual["estimate"], actual["low"], actual["high"]] == pytest.approx([0.35, *expected])


def test_leads_are_point_features_on_unmapped_flagged_roofs(town, run, tmp_path):
    run(
        "exportleads",
        SCORES=town.scores,
        TRAINING=town.training,
        PV=town.pv,
        LIMIT=200,
        OUTPUT=tmp_path / "a.geojson",
    )
    tasks = [
        json.loads(line)["features"][0]
        for line in (tmp_path / "a.geojson").read_text().split("\x1e")[1:]
    ]
    roofs = (
        read_scores(town.scores)
        .set_index("building_id")
        .loc[[task["properties"]["id"] for task in tasks]]
    )
    assert len(tasks) == 200 and {task["geometry"]["type"] for task in tasks} == {"Point"}
    assert (roofs.p_roofclf >= town.summary["deployment_threshold"]).all()
    assert roofs.sjoin(gpd.read_file(town.pv)).empty


def test_the_pre_declared_test_uses_only_new_quadrats(town, run, tmp_path):
    gpd.read_file(town.quadrats)[:9].to_file(tmp_path / "old.gpkg")
    train(
        tmp_path / "old.gpkg",
        town.pv,
        town.buildings,
        town.composites,
        tmp_path / "t",
        ablation=False,
    )
    inputs = dict(
        QUADRATS=town.quadrats,
        PV=town.pv,
        BUILDINGS=town.buildings,
        COMPOSITE_FOLDER=town.composites,
    )
    run("compareweightings", TRAINING=tmp_path / "t", **inputs, OUTPUT=tmp_path / "out")
    rows, summary = (
        pd.read_csv(tmp_path / "out" / "quadrats.csv"),
        json.loads((tmp_path / "out" / "summary.json").read_text()),
    )
    labelled = gpd.read_file(town.training / "buildings.gpkg").query("roof_area_m2 < 400")
    assert rows.quadrat.tolist() == [f"q{n:02}" for n in range(9, 14)]
    assert rows.true_m2.tolist() == pytest.approx(
        labelled.groupby("quadrat").pv_area_true_m2.sum()[9:].tolist()
    )
    assert summary["score_ratio"] == pytest.approx(
        rows.score_m2.sum() / rows.true_m2.sum(), rel=1e-6
    )
    assert summary["weighting"] == ("threshold" if summary["threshold_closer"] >= 4 else "score")
