"""Write the plugin zip. Its contents are the wheel's package, so the two cannot drift apart."""

import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).resolve().parents[1]


def build_package(directory, tree=ROOT):
    """Build the wheel and the zip of `tree` into `directory`, and return the zip's path."""
    builder = WheelBuilder(str(tree))
    wheel = next(builder.build(directory=str(directory), versions=["standard"]))
    path = Path(directory) / f"earthpv_qgis-{builder.metadata.version}.zip"
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if entry.filename.startswith("earthpv_qgis/"):
                target.writestr(entry, source.read(entry))
    return path


if __name__ == "__main__":
    print(build_package(sys.argv[1] if len(sys.argv) > 1 else ROOT / "dist"))
