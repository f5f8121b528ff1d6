"""A model that an earlier release trained is kept after new verdicts."""

import shutil

from benchmarks.rerun_jobs import STORED_STUDY, withhold_pages
from earthpv_qgis import Study, run_study
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.study.pipeline_status import plan_steps


def test_changed_verdicts_do_not_retrain_a_stored_model_after_one_run(tmp_path):
    shutil.unpack_archive(STORED_STUDY, tmp_path)
    study = Study.open(tmp_path / "study")
    run_study(study, progress=SILENT)
    done = study.read_settings().done
    # An earlier release stored no trained_labels, and its capacity is out of date.
    study.update_settings(done={name: done[name] for name in ("training", "scores")})
    run_study(study, progress=SILENT)
    withhold_pages(tmp_path)
    steps = {step.name: step for step in plan_steps(study)}
    assert steps["training"].has_newer_labels and not steps["training"].is_due
    assert steps["capacity"].is_due
