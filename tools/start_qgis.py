"""Start QGIS in a profile of its own, with the plugin installed from its zip and a study open."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tools.package import ROOT, build_package

OPEN_STUDY = """
import os, qgis.utils
qgis.utils.plugins["earthpv_qgis"].show_dock().open_study(os.environ["EARTHPV_STUDY"])
"""


def start_qgis(profiles, script, tree=ROOT, **variables):
    """Run QGIS with the plugin of `tree` until it closes, and execute `script` at its start."""
    profiles.mkdir(parents=True, exist_ok=True)
    profile = profiles / "profiles" / "default"
    shutil.rmtree(profile / "python" / "plugins" / "earthpv_qgis", ignore_errors=True)
    zipfile.ZipFile(build_package(profiles, tree)).extractall(profile / "python" / "plugins")
    settings = profile / "QGIS" / "QGIS3.ini"
    if not settings.exists():
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.write_text(
            "[PythonPlugins]\nearthpv_qgis=true\n[fonts]\ndownloadMissingFonts=false\n"
            "[core]\nhttpsfeedqgisorg\\disabled=true\n[earthpv]\nwelcomed=true\n"
        )
    (profiles / "start.py").write_text(script)
    command = [
        "qgis",
        "--nologo",
        "--noversioncheck",
        "--profiles-path",
        profiles,
        "--code",
        profiles / "start.py",
    ]
    return subprocess.call(command, env=os.environ | variables, cwd=profiles)


if __name__ == "__main__":
    sys.exit(
        start_qgis(
            ROOT / "build" / "qgis", OPEN_STUDY, EARTHPV_STUDY=str(Path(sys.argv[1]).resolve())
        )
    )
