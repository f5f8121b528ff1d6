import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from earthpv_qgis.classifier.features import BAND_MEAN_COLUMNS, FEATURES, compute_roof_features
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.workflows.train import train
from tests.helpers import write_raster


@pytest.fixture
def retrain(village, tmp_path):
    def retrain(town=village, ablation=False, **overrides):
        arguments = dict(
            quadrats=town.quadrats, pv=town.pv, buildings=town.buildings, imagery=town.composites
        )
        for name, value in overrides.items():
            if isinstance(value, gpd.GeoDataFrame):
                value.to_file(tmp_path / f"{name}.shp")
                overrides[name] = tmp_path / f"{name}.shp"
        return train(**arguments | overrides, output=tmp_path / "out", ablation=ablation)

    return retrain


def test_simulated_auc_is_near_the_papers(town):
    assert 0.8 < town.summary["median_auc"] < 0.93
    assert town.summary["precision"] >= 0.5
    ablation = pd.read_csv(town.training / "ablation.csv").set_index("variant")
    assert ablation.median_auc.size_only < ablation.median_auc.size_and_reflectance
    assert {"reflectance_only", "plus_shape", "plus_yard"} < set(ablation.index)


def test_scores_are_out_of_fold(town):
    roofs = gpd.read_file(town.training / "buildings.gpkg")
    x = pd.DataFrame(
        compute_roof_features(roofs.roof_area_m2, roofs[list(BAND_MEAN_COLUMNS)].to_numpy())
    )[list(FEATURES)]
    held_out = roofs.quadrat == "q03"
    oracle = make_pipeline(
        StandardScaler(), LogisticRegression(solver="newton-cholesky", tol=1e-10)
    )
    expected = oracle.fit(x[~held_out], roofs.has_pv[~held_out]).predict_proba(x[held_out])[:, 1]
    assert roofs.p_roofclf[held_out].to_numpy() == pytest.approx(expected, abs=1e-5)


def test_the_labels_hold_all_of_the_quadrats_pv(town):
    west, south, east, north = town.world.roofs.bounds[town.world.roof_index].T
    inside = shapely.contains_xy(
        shapely.union_all(town.boundaries), (west + east) / 2, (south + north) / 2
    )
    labelled = sum(town.summary["parcel_label_composition"].values())
    # The overhang of arrays of 400 m² and more belongs to no roof.
    assert 0.99 < labelled / town.world.panel_area_m2[inside].sum() < 1.001


@pytest.mark.filterwarnings("ignore:.*(Column names longer|Normalized/laundered)")
class TestFromShapefiles:
    def test_other_spellings_crs_and_order_give_the_same_model(self, village, retrain):
        quadrats = gpd.read_file(village.quadrats).assign(rule1_complete=" Yes").to_crs(3857)
        quadrats.columns = ["NAME", "Rule1_Complete", "geometry"]
        buildings = gpd.read_parquet(village.buildings).sample(frac=1, random_state=0).to_crs(32643)
        summary = retrain(quadrats=quadrats, buildings=buildings, pv=gpd.read_file(village.pv))
        for key in ("median_auc", "deployment_threshold"):
            assert summary[key] == pytest.approx(village.summary[key], abs=1e-5)

    def test_undeclared_and_held_out_quadrats_never_train(self, village, retrain):
        quadrats = gpd.read_file(village.quadrats)
        summary = retrain(
            quadrats=quadrats.assign(
                rule1_complete=quadrats.index != 0, held_out=quadrats.index == 1
            )
        )
        assert summary["quadrats_left_out"] == {
            "q00": "not declared Rule-1 complete",
            "q01": "held out",
        }
        assert [fold["quadrat"] for fold in summary["folds"]] == quadrats.name[2:].tolist()

    def test_a_fold_without_positives_has_no_auc(self, village, retrain, tmp_path):
        pv = gpd.read_file(village.pv)
        pv.loc[pv.intersects(village.boundaries[0].buffer(1e-3)), "generator:method"] = "thermal"
        retrain(pv=pv)
        fold = pd.read_csv(tmp_path / "out" / "folds.csv").iloc[0]
        assert fold.pv_roofs == 0 and fold[["auc", "auc_within_size", "rate_ratio"]].isna().all()

    @pytest.mark.parametrize(
        "name, change, message",
        [
            ("quadrats", lambda q: q[:2], "Too few quadrats"),
            ("quadrats", lambda q: q.drop(columns="rule1_complete"), "need the fields"),
            ("quadrats", lambda q: q.assign(rule1_complete="maybe"), "holds 'maybe'"),
            ("pv", lambda pv: pv.set_geometry(pv.representative_point()), "No positives"),
            ("pv", lambda pv: pv.set_geometry(pv.translate(5)), "No positives"),
        ],
    )
    def test_bad_input_names_its_cause(self, village, retrain, tmp_path, name, change, message):
        with pytest.raises(InputError, match=message):
            retrain(**{name: change(gpd.read_file(getattr(village, name)))})
        assert not (tmp_path / "out").exists()

    def test_names_stay_text(self, village, retrain, tmp_path):
        quadrats = gpd.read_file(village.quadrats)
        quadrats.loc[:1, "name"] = ["<b>x</b>", "=1+1"]
        retrain(quadrats=quadrats)
        assert "&lt;b&gt;x" in (tmp_path / "out" / "report.html").read_text("utf-8")
        assert "\n'=1+1," in (tmp_path / "out" / "folds.csv").read_text("utf-8")


def test_roofs_without_imagery_keep_their_row_and_are_excluded(town, retrain, tmp_path):
    shutil.copytree(town.composites, tmp_path / "holed")
    for path in (tmp_path / "holed").glob("*.tif"):
        with rasterio.open(path, "r+") as file:
            values = file.read()
            values[2, :, np.arange(file.width) % 40 < 4] = 0
            file.write(values)
    summary = retrain(town, imagery=tmp_path / "holed")
    roofs = gpd.read_file(tmp_path / "out" / "buildings.gpkg")
    assert len(roofs) == town.summary["buildings"]["total"]
    assert roofs.p_roofclf.isna().sum() == summary["buildings"]["without_imagery"] > 100
    assert summary["median_auc"] > 0.8


def test_the_roof_only_label_and_an_optional_raster(village, retrain, tmp_path):
    with rasterio.open(min(village.composites.glob("*.tif"))) as file:
        raster = write_raster(
            tmp_path / "seg.tif", file.read([1]) / 1e4, None, transform=file.transform
        )
    summary = retrain(ablation=True, label="roof", rasters={"segmentation": raster})
    roofs = gpd.read_file(tmp_path / "out" / "buildings.gpkg")
    assert np.allclose(
        roofs.pv_area_true_m2, roofs.pv_area_roof_m2 + roofs.pv_area_yard_overhang_m2
    )
    assert summary["buildings"]["with_pv"] < village.summary["buildings"]["with_pv"]
    assert summary["ablation"][-1]["variant"] == "plus_segmentation"
