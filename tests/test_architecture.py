import ast
import configparser
import re
from pathlib import Path

import pytest

import earthpv_qgis

ROOT = Path(earthpv_qgis.__file__).parent
PACKAGES = [
    "core",
    "geometry",
    "storage",
    "events",
    "osm",
    "labels",
    "imagery",
    "classifier",
    "survey",
    "estimation",
    "study",
    "simulation",
    "cross_checks",
    "workflows",
    "provider",
    "gui",
]
"""Every package, bottom-up. Each may import only those before it."""
TOP_LEVEL_MODULES = {"__init__", "__main__", "old_python"}
LEARNING_LIBRARIES = {"torch", "timm", "kymatio", "torchvision", "pywt"}
FORBIDDEN_LIBRARIES = {"PyQt5", "PyQt6", "multiprocessing", "pickle"}
IO_LIBRARIES = {"rasterio", "pyogrio", "requests", "pathlib", "os", "sqlite3", "matplotlib"}
PURE_MODULES = {
    "core": (
        "arrays dates enums errors imagery_source intervals limits memo names numerals palette "
        "progress size_bins urls"
    ),
    "geometry": "*",
    "storage": "number_formats osm_data roof_filter tag_fields",
    "events": "file_versions model",
    "osm": "features output_tags plant_context pv_filter tags",
    "labels": "installations quadrat_blocks quadrats roof_attribution stated_capacity",
    "imagery": "bands block_sampling boa_offset budget coverage_mask recipe scaling tiff",
    "classifier": (
        "applicability calibration_ratios diagnostics distribution_shift explanation features "
        "logistic_regression metrics validation"
    ),
    "survey": (
        "area_estimates estimated_arrays outline_editor traces "
        "aerial_regression aerial_wave agreement audit verdict_errors "
        "baseline_area batch_allocation consensus double_counting frame_coverage "
        "greg_estimator growth_estimator marks panel_attribution rating reviewer_quality "
        "imagery_order rated_prefixes roof_selection sampling_design schema shown_imagery "
        "spread_order unit_dates "
        "block_design block_frame block_sweep roof_framing gallery_layout page_checks"
    ),
    "estimation": (
        "aerial_auxiliary "
        "capacity_estimates combined_estimator disaggregation domain_estimate growth "
        "blocks/composite blocks/domain blocks/estimator blocks/known_areas blocks/off_footprint "
        "blocks/sample contributions figure_dates missing_estimate "
        "planning/* power_density projection quadrat_domain quadrat_estimator review_domain "
        "register_comparison small_area_model small_area_tables summary_schema units"
    ),
}
"""By package, the modules that do no I/O, directly or through what they import."""


def iterate_nodes(node, skip_type_checking):
    yield node
    for child in ast.iter_child_nodes(node):
        is_type_checking = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if not (skip_type_checking and is_type_checking):
            yield from iterate_nodes(child, skip_type_checking)


def iterate_imports(path, skip_type_checking=False):
    package = path.relative_to(ROOT.parent).parts[:-1]
    for node in iterate_nodes(ast.parse(path.read_text("utf-8")), skip_type_checking):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            module = base + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] for alias in node.names)


def test_every_package_is_known():
    names = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    assert names == {*PACKAGES, *TOP_LEVEL_MODULES}


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_one_way(package):
    forbidden = set(FORBIDDEN_LIBRARIES)
    forbidden |= {"qgis"} if package not in ("gui", "provider") else set()
    forbidden |= LEARNING_LIBRARIES if package != "cross_checks" else set()
    later_packages = PACKAGES[PACKAGES.index(package) + 1 :]
    violations = [
        f"{path.relative_to(ROOT)} imports {'.'.join([library, *rest])}"
        for path in (ROOT / package).rglob("*.py")
        for library, *rest in iterate_imports(path)
        if library in forbidden or (library == "earthpv_qgis" and rest[0] in later_packages)
    ]
    assert violations == []


def test_pure_modules_import_only_pure_modules():
    paths = set()
    for package, patterns in PURE_MODULES.items():
        for pattern in patterns.split():
            matches = set((ROOT / package).glob(f"{pattern}.py"))
            assert matches, f"{package}/{pattern}.py does not exist"
            paths |= matches
    pure = {path.relative_to(ROOT).with_suffix("").parts for path in paths}
    violations = [
        f"{path.relative_to(ROOT)} imports {'.'.join([library, *rest])}"
        for path in sorted(paths)
        for library, *rest in iterate_imports(path, skip_type_checking=True)
        if library in IO_LIBRARIES
        or (library == "earthpv_qgis" and not {tuple(rest), tuple(rest[:-1])} & pure)
    ]
    assert violations == []


def test_workflows_holds_only_the_public_jobs():
    for path in (ROOT / "workflows").rglob("*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if not isinstance(node, ast.Import | ast.ImportFrom | ast.If | ast.Expr):
                assert getattr(node, "name", None) in earthpv_qgis.__all__, f"{path}:{node.lineno}"


def test_the_docs_name_only_source_files_that_exist():
    for page in (ROOT.parent / "docs").glob("*.md"):
        for name in re.findall(
            rf"`((?:{'|'.join(PACKAGES)})/[\w/]+\.py)`", page.read_text("utf-8")
        ):
            assert (ROOT / name).exists(), f"{page.name} names {name}"


def test_metadata_states_the_package_version():
    metadata = configparser.ConfigParser()
    metadata.read(ROOT.parent / "metadata.txt")
    assert dict(metadata["general"])["version"] == earthpv_qgis.__version__


def test_no_name_is_qt5s_alone():
    """Qt 6 has no unscoped enums and no exec_, and keeps actions and shortcuts in QtGui."""
    from qgis import core, gui
    from qgis.PyQt import QtCore, QtGui, QtNetwork, QtWidgets

    classes = {
        k: v for m in (core, gui, QtCore, QtGui, QtNetwork, QtWidgets) for k, v in vars(m).items()
    }
    for path in (*(ROOT / "gui").rglob("*.py"), *(ROOT / "provider").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute):
                owner = classes.get(getattr(node.value, "id", None))
                assert not isinstance(getattr(owner, node.attr, None), int), f"{path}: {node.attr}"
                assert node.attr not in ("exec_", "setMargin", "toTime_t"), path
        for *_, module, name in (parts for parts in iterate_imports(path) if len(parts) > 1):
            assert name not in ("QVariant", "QRegExp", "QDesktopWidget", "QTextCodec"), path
            assert module != "QtWidgets" or name not in ("QAction", "QShortcut"), path


def test_text_is_never_read_or_written_in_the_platforms_encoding():
    for path in ROOT.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "").endswith(
                ("read_text", "write_text")
            ):
                assert re.search("'utf-8'|'ascii'", ast.unparse(call)), path
