"""Charts as matplotlib renders them. Tests without the `plots` marker get a stub instead."""

import base64
import re
from xml.etree import ElementTree

import pytest

from earthpv_qgis import train


@pytest.mark.plots
def test_the_training_report_embeds_rendered_charts(village, tmp_path):
    inputs = village.quadrats, village.pv, village.buildings, village.composites
    train(*inputs, tmp_path, ablation=False)
    page = (tmp_path / "report.html").read_text("utf-8")
    charts = re.findall(r"data:image/svg\+xml;base64,([\w+/=]+)", page)
    assert len(charts) == 4
    for chart in charts:
        assert ElementTree.fromstring(base64.b64decode(chart)).findall(".//{*}path")
