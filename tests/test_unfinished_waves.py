"""A further wave that is drawn while the end of an earlier one is unrated."""

import numpy as np
import pandas as pd
import pytest

from earthpv_qgis import capacity, draw_review
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.survey.aerial_regression import compute_variance_weights
from earthpv_qgis.survey.draw import draw_sample
from earthpv_qgis.survey.options import DrawReviewOptions
from earthpv_qgis.survey.rating_queue import QueueType, load_queue
from earthpv_qgis.survey.sampling_design import compute_design_weights
from tests.aerial_site import Site, StoredPredictor
from tests.test_survey_estimators import AREA, draw_wave


@pytest.mark.parametrize("is_same_review", [True, False])
def test_weights_are_unbiased_after_an_unfinished_wave(is_same_review):
    """A wave of the same review excludes the unrated roofs, and one of another review does not."""
    follows = np.array([[False, False], [is_same_review, False]])
    totals = []
    for seed in range(40):
        first = draw_wave(900, seed, score=np.full(len(AREA), np.nan))
        first["is_included"] = first.index < 200
        rows = np.setdiff1d(np.arange(len(AREA)), first.row) if is_same_review else None
        both = pd.concat([first, draw_wave(200, seed, 1, rows)], ignore_index=True)
        weights = compute_design_weights(both, np.ones((2, len(both)), bool), np.ones(2), follows)
        totals.append(weights @ AREA[both.row])
    assert np.mean(totals) == pytest.approx(AREA.sum(), rel=0.02)


def test_the_variance_includes_the_expansion_to_the_unrated_roofs():
    """A certainty roof that is rated with the probability 1/5 has the weight 5 in both waves."""
    columns = {"wave_fraction": 0.25, "own_weight_fraction": 0.25, "expansion_factor": 5}
    sample = pd.DataFrame({"weight": [5.0], **columns})
    assert np.sum(compute_variance_weights(sample)) == pytest.approx(5 * 4)


def test_an_aerial_wave_is_queued_first_and_counts_before_the_first_wave_is_finished(tmp_path):
    site, directory = Site.simulate(tmp_path, 400), tmp_path / "review"
    arguments = {"buildings": site.buildings, "block_count": 0}
    draw_review(**arguments, output=directory, roofs=250, progress=SILENT)
    site.rate_roofs(directory, slice(80))
    options = DrawReviewOptions(**arguments, extend=directory, roofs=60)
    draw_sample(options, SILENT, StoredPredictor(site.truth.pv_m2))
    queue = load_queue(directory, "one", QueueType.OPEN)
    review = site.rate_roofs(directory, slice(250, None))
    summary = capacity(
        buildings=site.buildings, review=directory, output=tmp_path / "capacity", progress=SILENT
    )
    assert summary["reviewed"]["out_of_turn"] == 0
    assert "measured on 140 random roofs" in summary["basis"]
    area = summary["pv_area_m2"]
    assert area["low"] < site.truth.pv_m2.sum() < area["high"]
    assert queue.keys[0] == (review.roofs.building_id[250], 1)
