"""Runs each benchmark with `--tiny`, so that none breaks unseen."""

import re
import runpy
import sys

import pytest

from benchmarks.commits import ROOT, MissingInputError, export_commit

BENCHMARKS = sorted(
    path.stem
    for path in (ROOT / "benchmarks").glob("*.py")
    if '__name__ == "__main__"' in path.read_text("utf-8") and not path.stem.endswith("_jobs")
)
NEAR_ONE = r"(0\.[5-9]|1\.[0-4])\d*"
EXPECTED_OUTPUT = {
    "aerial": r"resnet18 +none.*default, seed 0: AUC [01]\.\d",
    "aerial_waves": r"ratio.*adversarial[^\n]*\d.*correlation by building",
    "block_frame": r"area alone: \d,\d{3} blocks.*with roofs: \d,\d{3} blocks",
    "careless_pages": r"bias +half_width +coverage.*0\.1 +False +-?0\.\d",
    "change": r"the same grid: \{'sensitivity': (1\.0|0\.9).*Fell back in \d of 4 tests",
    "compositing": r"commit 8830aa5.*times our bytes.*\b0 values differ from ours",
    "country_download": r"each block once.*[1-9]\.\d\d times fewer bytes",
    "everything": r"10x, striped-mosaic.*createdemo +\d.*exportreview +\d.*scoreaerial +\d",
    "fast_paths": r"second-source check +\+\d.*small tiles by GDAL +[-+]\d",
    "field": r"Missing estates and farm arrays +1\.0 +\d\.\d",
    "forecast": r"forecast +obtained.*footprints, 600 roofs: 10 h of roofs +1",
    "growth": r"Added area, erring +1\.0 +\d\.\d.*Percent per region, erring",
    "key_latency": r"WMS \| open \| \d+.*WMS \| private \| \d+",
    "land_cover": r"f1 +mean +0\.\d.*Cerrado",
    "peshawar": r"812 roofs, 10\d with PV.*classifier +0\.8",
    "real_roofs": r"Bern: [^\n]*MWp.*Berlin: [^\n]*adds nothing",
    "regions": r"5 regions +\d.*kWp per building +\d",
    "scale": r"fetch buildings +\d.*reviewed, footprints +\d",
    "rerun": r"a712b3d +first run.*live estimate.*is \d+\.\d times faster",
    "review": r"of the baseline, % +100\.0.*audit +\w+.*The working tree: \d traced.*empty block",
    "self_selection": r"pick roofs with panels +0 +0\.[3-9].*skip 70%",
    "speed": r"deflate, Processing[^\n]*exactextract.*train, .*a712b3d[^\n]*ratio \d",
    "team": r"3 quadrats with 30 panels.*all in conflict +\d",
    "tracing": r"A drag fits \d+%.*Three clicks \| [01]\.\d.*a rough outline \| [01]\.\d",
    "worlds": rf"600 roofs +1\.0 +{NEAR_ONE}.*600 roofs: squares",
}
"""A regular expression that the output of each benchmark matches."""


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_runs_at_its_tiny_size(name, monkeypatch, capfd):
    assert name in EXPECTED_OUTPUT, f"Add benchmarks/{name}.py to EXPECTED_OUTPUT."
    monkeypatch.setattr(sys, "argv", [name, "--tiny"])
    monkeypatch.delitem(sys.modules, f"benchmarks.{name}", raising=False)
    try:
        runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    except MissingInputError as error:
        pytest.skip(str(error))
    output = capfd.readouterr().out
    assert re.search(EXPECTED_OUTPUT[name], output, re.DOTALL), output


def test_a_commit_that_the_history_lacks_is_named_with_the_remedy():
    with pytest.raises(MissingInputError, match=r"commit 0000000.*git fetch --unshallow"):
        export_commit("0000000")
