"""Paths of the plugin's data files."""

from pathlib import Path


def get_resource_path(*parts: str) -> Path:
    """Return a path under `resources/` or `josm_mapcss/`, or of `metadata.txt`.

    The zip and the wheel carry these inside the package; a checkout keeps them beside it.
    """
    package = Path(__file__).resolve().parents[1]
    return (package if (package / "metadata.txt").exists() else package.parent).joinpath(*parts)
