"""Algorithms that train, apply and test the Sentinel-2 classifier."""

from typing import Any

from ..classifier.options import (
    CompareScoresOptions,
    RoofSpectraOptions,
    ScoreLayerOptions,
    ScoreRegionOptions,
    TrainOptions,
)
from ..core.job_options import Option
from ..core.progress import Progress
from ..estimation.options import CompareWeightingsOptions
from . import styles
from .algorithm import JobAlgorithm, Output
from .sink_algorithms import AnnotatingAlgorithm
from .values import ArgumentValues

_RASTER_HELP = "A 0-1 raster from another detector. It is tested in the ablation only."


class Train(JobAlgorithm):
    JOB, OPTIONS, GROUP = "train", TrainOptions, "classify"
    TITLE = "Train the classifier"
    EXTRA_PARAMETERS = (
        Option("Segmentation raster", "band", _RASTER_HELP, name="SEGMENTATION", advanced=True),
        Option("Fraction raster", "band", _RASTER_HELP, name="FRACTION", advanced=True),
    )
    OUTPUTS = {
        "MODEL": Output("file", "Model", file="model.json"),
        "REPORT": Output("html", "Training report", file="report.html"),
        "MEDIAN_AUC": Output("number", "Median AUC", key="median_auc"),
    }

    def get_overrides(self, values: ArgumentValues, progress: Progress) -> dict[str, Any]:
        return {"rasters": values.to_keywords("SEGMENTATION", "FRACTION")}


class RoofSpectra(AnnotatingAlgorithm):
    JOB, OPTIONS, GROUP = "roof_spectra", RoofSpectraOptions, "classify"
    TITLE = "Roof spectra"

    def run_job(self, options: RoofSpectraOptions, progress: Progress) -> object:
        from ..classifier.layer_scoring import annotate_spectra

        return annotate_spectra(options, progress)


class ScoreLayer(AnnotatingAlgorithm):
    JOB, OPTIONS, GROUP = "score_layer", ScoreLayerOptions, "classify"
    TITLE = "Score a layer"
    STYLES = {"OUTPUT": styles.style_roof_scores}

    def run_job(self, options: ScoreLayerOptions, progress: Progress) -> object:
        from ..classifier.layer_scoring import annotate_scores

        return annotate_scores(options, progress)


class ScoreRegion(JobAlgorithm):
    JOB, OPTIONS, GROUP = "score_region", ScoreRegionOptions, "classify"
    TITLE = "Score a region"
    OUTPUTS = {"SCORED": Output("number", "Buildings scored", key="scored")}


class CompareWeightings(JobAlgorithm):
    JOB, OPTIONS, GROUP = "compare_weightings", CompareWeightingsOptions, "opinions"
    TITLE = "Test the weighting on new quadrats"
    OUTPUTS = {"WEIGHTING": Output("text", "The weighting to use", key="weighting")}


class CompareScores(JobAlgorithm):
    JOB, OPTIONS, GROUP = "compare_scores", CompareScoresOptions, "opinions"
    TITLE = "Compare two runs"
    OUTPUTS = {
        "CELLS": Output("layer", "Shift per cell", file="cells.gpkg"),
        "FLIPS": Output("layer", "Flipped roofs", file="flips.gpkg"),
        "REPORT": Output("html", "Comparison", file="report.html"),
    }
    STYLES = {"CELLS": styles.style_cell_shifts, "FLIPS": styles.style_flag_changes}
