"""Tests the planning dialog with its power density setting, and the capacity settings dialog."""

import pytest
from qgis.PyQt.QtWidgets import QLabel

from earthpv_qgis.events.model import EventKind
from earthpv_qgis.gui.results.next_steps import NextStepsDialog
from earthpv_qgis.study.capacity_settings import ReportSettings
from earthpv_qgis.study.pipeline import read_stored_capacity
from earthpv_qgis.study.study import Study
from earthpv_qgis.workflows.study.run import run_study
from tests.test_dock import window  # noqa: F401


@pytest.fixture
def town(village):
    """Make `town_study` small: these tests do not depend on the classifier's skill."""
    return village


def test_power_density_is_set_or_fitted_and_durations_are_measured(window, town_study, tmp_path):  # noqa: F811
    with town_study.database.open() as transaction:
        uid = transaction.read_quadrats()[0].uid
        for block in range(1, 13):
            timestamp = f"2026-03-01T09:{4 * block:02}:00+00:00"
            transaction.log.write(
                (EventKind.SWEPT, f"{uid}/{block}"), {"bounds": [0] * 4}, timestamp=timestamp
            )
    town_study.update_settings(capacity={"weighting": "threshold"})
    workspace = window.open_study(town_study).workspace

    def run():
        run_study(town_study)
        workspace.results_changed.emit()

    dialog = NextStepsDialog(window, workspace, run)
    dialog.show()
    window.wait_until_idle()
    assert "Run the study" in dialog.advice.text()

    power = dialog.power
    power.range_button.click()
    power.low.setValue(0.22)
    power.high.setValue(0.21)
    dialog.apply_button.click()
    window.wait_until_idle()
    assert (
        "lower end first" in dialog.error_label.text() and read_stored_capacity(town_study) is None
    )

    power.high.setValue(0.24)
    dialog.apply_button.click()
    window.wait_until_idle()
    assert town_study.read_settings().capacity == {
        "weighting": "threshold",
        "kwp_range": [0.22, 0.24],
    }
    assert "0.230 kWp per m² of panels (0.220 to 0.240), as set" in power.current_label.text()
    assert "Relying on the quadrats" in [label.text() for label in dialog.findChildren(QLabel)]
    assert "4 min for a 200 m block of a quadrat (your team's, timed 11" in dialog.durations.text()

    known_kwp_path = tmp_path / "known.csv"
    power.fit_button.click()
    power.known_kwp_file.setFilePath(str(known_kwp_path))
    for kwp in (4, 3):
        known_kwp_path.write_text("kwp,pv_m2\n" + f"{kwp},20\n" * 12)
        dialog.apply_button.click()
        window.wait_until_idle()
        assert read_stored_capacity(town_study)["power"]["estimate"] == pytest.approx(kwp / 20)
    assert "fitted from 12 roofs" in power.current_label.text()


def test_the_capacity_settings_dialog_stays_open_until_its_values_are_valid(window, tmp_path):  # noqa: F811
    study = Study.create(tmp_path / "study", "Town")
    dialog = window.open_study(study).results.open_run_dialog().edit_capacity_settings()
    dialog.kwh_per_kwp.setValue(4)
    dialog.accept()
    window.wait_until_idle()
    assert dialog.isVisible() and dialog.error_label.text().startswith("The yield is")
    assert ReportSettings.from_study(study) == ReportSettings()
    dialog.kwh_per_kwp.setValue(1500)
    dialog.accept()
    window.wait_until_idle()
    assert window.get_dialog() is None
    assert ReportSettings.from_study(study) == ReportSettings(kwh_per_kwp=1500)
