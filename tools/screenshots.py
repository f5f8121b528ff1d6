"""Regenerates the manual's screenshots in a QGIS window. Needs a display, such as Xvfb."""

import sys
import tempfile
from pathlib import Path

from tools.package import ROOT
from tools.start_qgis import start_qgis

if __name__ == "__main__":
    images = Path(sys.argv[1] if len(sys.argv) > 1 else ROOT / "docs" / "images").resolve()
    images.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as profiles:
        variables = {"EARTHPV_IMAGES": str(images), "QT_QPA_PLATFORM": "xcb"}
        for tour in sys.argv[2:] or ("tour", "review_tour", "team_tour", "growth_tour"):
            script = f"import sys\nsys.path.append({str(ROOT / 'tools')!r})\nimport {tour}\n"
            if failed := start_qgis(Path(profiles, tour), script, **variables):
                sys.exit(failed)
