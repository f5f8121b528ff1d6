"""A site with known panels, reviewers who trace them, and a predictor that needs no network."""

from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from earthpv_qgis import draw_review
from earthpv_qgis.classifier.footprint_cells import open_roofs
from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.labels.roof_attribution import YARD_M, share_arrays
from earthpv_qgis.survey.draw import draw_sample
from earthpv_qgis.survey.options import DrawReviewOptions
from earthpv_qgis.survey.rating import Rating, encode_outlines
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.wave_sampling import Wave
from tests.aerial import write_orthophoto
from tests.helpers import UTM, X0, Y0


@dataclass(frozen=True)
class StoredPredictor:
    """A `PanelAreaPredictor` that looks up `area_m2` by building id."""

    area_m2: pd.Series
    fingerprint: int = 1

    def predict(self, roofs, progress):
        return self.area_m2.reindex(roofs.building_id).to_numpy(float)


@dataclass(frozen=True)
class Site:
    buildings: Path
    orthophoto: Path | None
    census: Wave
    """Every roof, as one wave."""
    truth: pd.DataFrame
    """Each roof's `pv_m2`, and its `panels` as WKT, by building id in the order of `census`."""

    @classmethod
    def open(cls, buildings, panels, orthophoto=None):
        """`panels` is a GeoSeries in metres."""
        with open_roofs(None, None, buildings, None, SILENT) as (scores, _):
            census = Wave.draw(scores, None, None, 10**6, 0, SILENT)
        roofs = gpd.GeoSeries(census.roofs.geometry.to_numpy(), crs=4326).to_crs(panels.crs)
        shares = share_arrays(panels.to_numpy(), roofs.to_numpy(), YARD_M)
        pairs = pd.DataFrame({"array": shares.array_index, "pv_m2": shares.share_m2})
        pairs = pairs.set_index(shares.roof_index).query("pv_m2 > 0").groupby(level=0)
        outlines = panels.to_crs(4326).to_numpy()
        texts = pairs["array"].agg(lambda rows: encode_outlines(shapely.get_parts(outlines[rows])))
        truth = pd.DataFrame({"pv_m2": pairs.pv_m2.sum(), "panels": texts}, roofs.index)
        truth = truth.fillna({"pv_m2": 0, "panels": ""}).set_axis(census.roofs.building_id)
        return cls(buildings, orthophoto, census, truth)

    @classmethod
    def simulate(cls, directory, roof_count, pitch_m=30, with_orthophoto=False):
        """Write a grid of roofs, about a quarter of them with an array."""
        rng = np.random.default_rng(0)
        x, y = pitch_m * np.array(np.divmod(np.arange(roof_count), int(roof_count**0.5)))
        x, y = x + X0, y + Y0
        side_m = rng.uniform(8, 18, roof_count)
        roofs = shapely.box(x, y, x + side_m, y + side_m)
        panels = shapely.box(x + 1, y + 1, x + side_m - 1, y + rng.uniform(3, 7, roof_count))
        panels = gpd.GeoSeries(panels[rng.random(roof_count) < 0.25], crs=UTM)
        gpd.GeoSeries(roofs, crs=UTM).to_file(directory / "buildings.gpkg")
        orthophoto = None
        if with_orthophoto:
            orthophoto = directory / "ortho.tif"
            write_orthophoto(orthophoto, roofs, panels.to_numpy(), 0.25, UTM)
        return cls.open(directory / "buildings.gpkg", panels, orthophoto)

    def draw_first_wave(self, directory, roof_count, seed=0):
        options = {"roofs": roof_count, "seed": seed, "block_count": 0, "progress": SILENT}
        draw_review(buildings=self.buildings, output=directory, **options)
        return self.rate_roofs(directory)

    def draw_later_wave(self, directory, roof_count, predictions=None, seed=0):
        """Extend the review in `directory`, with `predictions` by building id if there are any."""
        options = DrawReviewOptions(
            buildings=self.buildings, extend=directory, roofs=roof_count, seed=seed, block_count=0
        )
        draw_sample(options, SILENT, None if predictions is None else StoredPredictor(predictions))
        return self.rate_roofs(directory)

    def rate_roofs(self, directory, rows=slice(None), **fields):
        """Give each unrated roof of `rows` two correct ratings, and return the review."""
        review = Review.open(directory)
        ids = review.roofs.building_id[rows]
        ratings = []
        for roof in self.truth.loc[ids[~ids.isin(review.read_ratings().building_id)]].itertuples():
            verdict = Verdict.YES if roof.pv_m2 else Verdict.NO
            trace = {"pv_m2": roof.pv_m2, "panels": roof.panels} | fields if roof.pv_m2 else {}
            ratings.append(Rating(roof.Index, "one", verdict, **trace))
            ratings.append(Rating(roof.Index, "two", verdict, look=2))
        review.store_ratings(ratings)
        return review
