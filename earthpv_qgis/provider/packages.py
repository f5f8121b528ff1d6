"""Finds missing Python packages, and gives installation instructions for this QGIS build."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from pathlib import Path

from .i18n import tr


class Feature(Enum):
    CORE = 0
    IMAGERY = 1
    CLUSTER = 2
    LEARNING = 3


class Build(Enum):
    CONDA = 0
    WINDOWS = 1
    MACOS = 2
    FLATPAK = 3
    LINUX = 4


@dataclass(frozen=True)
class Package:
    module: str
    name: str
    feature: Feature
    is_pip_safe: bool = True
    """False if its wheel bundles a second GDAL, PROJ, GEOS or numpy, which can crash QGIS."""
    is_system_package: bool = True
    """Whether QGIS's installers and Debian provide it, rather than pip."""


PACKAGES = (
    Package("numpy", "numpy", Feature.CORE, is_pip_safe=False),
    Package("shapely", "shapely", Feature.CORE, is_pip_safe=False),
    Package("pyproj", "pyproj", Feature.CORE, is_pip_safe=False),
    Package("pyogrio", "pyogrio", Feature.CORE, is_pip_safe=False),
    Package("scipy", "scipy", Feature.CORE),
    Package("pandas", "pandas", Feature.CORE),
    Package("pyarrow", "pyarrow", Feature.CORE),
    Package("matplotlib", "matplotlib", Feature.CORE),
    Package("jinja2", "jinja2", Feature.CORE),
    Package("requests", "requests", Feature.CORE),
    Package("rasterio", "rasterio", Feature.IMAGERY, is_pip_safe=False),
    Package("distributed", "distributed", Feature.CLUSTER, is_system_package=False),
    Package("torch", "torch", Feature.LEARNING, is_system_package=False),
    Package("torchvision", "torchvision", Feature.LEARNING, is_system_package=False),
    Package("timm", "timm", Feature.LEARNING, is_system_package=False),
    Package("pywt", "pywavelets", Feature.LEARNING, is_system_package=False),
    Package("kymatio", "kymatio", Feature.LEARNING, is_system_package=False),
    Package("safetensors", "safetensors", Feature.LEARNING, is_system_package=False),
)


def find_missing() -> list[Package]:
    """Return the packages that are not installed, without importing any."""
    return [package for package in PACKAGES if not _is_installed(package.module)]


def find_missing_for_module(module: str) -> list[Package]:
    """Return the package of `module`, and the other missing ones that its feature needs."""
    listed = next((package for package in PACKAGES if package.module == module), None)
    failed = listed or Package(module, module, Feature.CORE, is_system_package=False)
    features = Feature.CORE, failed.feature
    return [failed, *(p for p in find_missing() if p.feature in features and p != failed)]


def describe_feature(feature: Feature) -> str:
    return {
        Feature.CORE: tr("Everything"),
        Feature.IMAGERY: tr("Sentinel-2: fetching it, training, scoring, and the demo"),
        Feature.CLUSTER: tr("Optional: running on a Dask cluster"),
        Feature.LEARNING: tr("Optional: the aerial model, and the second opinions that train one"),
    }[feature]


def detect_build() -> Build:
    if Path(sys.prefix, "conda-meta").is_dir():
        return Build.CONDA
    if Path("/.flatpak-info").exists():
        return Build.FLATPAK
    return {"win32": Build.WINDOWS, "darwin": Build.MACOS}.get(sys.platform, Build.LINUX)


def list_install_steps(packages: Sequence[Package], build: Build) -> list[str]:
    """Return the instructions, in order, that install `packages` on `build`."""
    if build is Build.CONDA:
        from_system = [package for package in packages if package.name != "kymatio"]
    elif build in (Build.WINDOWS, Build.MACOS):
        from_system = [package for package in packages if package.is_system_package]
    elif build is Build.LINUX:  # Debian has no pyarrow
        from_system = [p for p in packages if p.is_system_package and p.name != "pyarrow"]
    else:
        from_system = []
    from_pip = [package.name for package in packages if package not in from_system]
    steps = []
    if from_system:
        steps.append(_format_system_step([package.name for package in from_system], build))
    if from_pip:
        steps.append(_format_pip_step(" ".join(from_pip), build))
    return [*steps, tr("Then restart QGIS.")]


def _format_system_step(names: list[str], build: Build) -> str:
    if build is Build.CONDA:
        # QGIS does not start beside PyTorch unless OpenBLAS is named too.
        names = ["pytorch-cpu libopenblas" if name == "torch" else name for name in names]
        template = tr("In QGIS's environment, run: conda install -c conda-forge {0}")
        return template.format(" ".join(names))
    if build is Build.MACOS:
        return tr("Install QGIS 4 from qgis.org, which comes with {0}.").format(", ".join(names))
    system_names = [f"python3-{name}" for name in names]
    if build is Build.WINDOWS:
        return tr(
            "Close QGIS. In the Start menu's QGIS folder run Setup as administrator, choose "
            "Advanced Install, and tick {0}. Do not use pip for this: it can crash QGIS."
        ).format(", ".join(system_names))
    return tr("On Debian or Ubuntu, run: sudo apt install {0}").format(" ".join(system_names))


def _format_pip_step(names: str, build: Build) -> str:
    if build is Build.MACOS:
        return tr(
            "In QGIS's Python console, run: import pip; pip.main('install --user {0}'.split())"
        ).format(names)
    command = {
        Build.CONDA: "pip install",
        Build.WINDOWS: "python -m pip install --user",
        Build.FLATPAK: "flatpak run --command=pip3 org.qgis.qgis install --user",
        Build.LINUX: "python3 -m pip install --user --break-system-packages",
    }[build]
    if build is Build.WINDOWS:
        return tr("In the OSGeo4W Shell, run: {0} {1}").format(command, names)
    return tr("Run: {0} {1}").format(command, names)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False
