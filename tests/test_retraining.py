"""New verdicts renew only the estimate. A wave, a request or another input retrains."""

import shutil

from earthpv_qgis.__main__ import main
from earthpv_qgis.classifier.training_store import TrainingStore
from earthpv_qgis.core.enums import Design
from earthpv_qgis.core.progress import SILENT, Progress
from earthpv_qgis.study.frame_memo import release_frame_memo
from earthpv_qgis.study.live_estimate import compute_live_estimate
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.study.pipeline_status import plan_steps
from earthpv_qgis.study.study import Study
from earthpv_qgis.workflows.study.run import run_study
from tests.test_live_estimate import drawn as drawn
from tests.test_live_estimate import rate_units


def list_due_steps(study):
    return [step.name for step in plan_steps(study) if step.is_due]


def open_training(study):
    return TrainingStore.open(study.folder / "training")


def test_only_a_first_model_a_request_or_a_wave_trains(drawn, village, tmp_path, skip_josm_batches):
    drawn.link_input("imagery", village.composites)
    rate_units(drawn, 100)
    assert list_due_steps(drawn) == ["training", "scores", "capacity"]
    first = run_study(drawn, progress=SILENT)

    rate_units(drawn, 30)
    assert list_due_steps(drawn) == ["capacity"] and plan_steps(drawn)[2].has_newer_labels
    drawn.update_settings(label="roof")
    assert list_due_steps(drawn) == ["training", "scores", "capacity"]
    drawn.update_settings(label=None)
    messages = []
    second = run_study(drawn, progress=Progress(say=messages.append))
    assert second["model_fingerprint"] == first["model_fingerprint"]
    assert (first["reviewed"]["roofs"], second["reviewed"]["roofs"]) == (100, 130)
    assert any("retrain=True" in message for message in messages) and not list_due_steps(drawn)
    # The estimate takes out-of-fold scores from this table, and the model's for the other roofs.
    assert len(open_training(drawn).read_rated_roofs(["building_id"])) == 100

    copy = Study.open(shutil.copytree(drawn.folder, tmp_path / "copy"))
    copy.link_input("imagery", village.composites)
    assert main(["run", str(drawn.folder), "--retrain"]) == 0
    assert not any(step.is_due or step.has_newer_labels for step in plan_steps(drawn))
    warm = compute_live_estimate(drawn, 0.1, SILENT)
    release_frame_memo()
    assert warm == compute_live_estimate(drawn, 0.1, SILENT) and warm.is_run_current
    draw_study_review(copy, Design.CAPACITY, 10, 2, SILENT, block_count=0)
    requested, for_wave = open_training(drawn), open_training(copy)
    assert requested.model.fingerprint == for_wave.model.fingerprint != first["model_fingerprint"]
    assert requested.summary["reviewed_roofs"] == 130
