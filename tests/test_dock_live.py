"""The dock shows the lead the live estimate, and hides every estimate during a review session."""

from qgis.PyQt.QtWidgets import QLabel

from tests.test_dock import window as window
from tests.test_live_estimate import drawn as drawn
from tests.test_live_estimate import rate_units


def list_visible_texts(dock):
    texts = []
    for index in range(dock.tabs.count()):
        dock.tabs.setCurrentIndex(index)
        texts += [label.text() for label in dock.findChildren(QLabel) if label.isVisible()]
    return texts


def test_verdicts_from_another_program_renew_the_panel_except_in_a_session(window, drawn, qtbot):
    rate_units(drawn, 5)
    dock = window.open_study(drawn)
    dock.tabs.setCurrentWidget(dock.team)
    panel = dock.team.live
    qtbot.waitUntil(lambda: "5 roofs are judged" in panel.details.text(), timeout=30_000)
    rate_units(drawn, 60)
    qtbot.waitUntil(lambda: "65 random roofs" in panel.details.text(), timeout=30_000)
    assert panel.title.text().endswith("on the mapped buildings")
    assert "No audit yet" in panel.details.text() and "more, at" in panel.hours.text()
    qtbot.wait(500)
    assert panel.title.text().startswith("Live: About")  # reading the study starts no further job

    dock.results.findings.setText("About 1 MWp")
    dock.workspace.is_reviewing = True
    qtbot.wait(400)
    assert not [text for text in list_visible_texts(dock) if "MWp" in text or "±" in text]
    dock.workspace.is_reviewing = False
    qtbot.waitUntil(panel.isVisible, timeout=30_000)
    assert "About 1 MWp" in list_visible_texts(dock)
