"""Cross-checks of the simulated demo, compared with its ground truth."""

from ..core.progress import SILENT, Progress
from ..study.study import TRUTH_FORMAT, Study
from .options import DetectChangeOptions
from .study_checks import audit_study, check_land_cover

_INDENT = " " * 10


def run_demo_checks(study: Study, progress: Progress = SILENT) -> list[str]:
    """Run the change and land-cover checks on a completed demo `study`; return summary lines."""
    from .change.detection import write_change_map
    from .change.label_audit import AUDIT
    from .land_cover.ndvi_extraction import Year

    truth = TRUTH_FORMAT.read(study.folder / "truth.json")
    baseline = study.folder / "earlier"
    if not baseline.exists():
        return []
    change_map = study.folder / "change.tif"
    if not change_map.exists():
        options = DetectChangeOptions(baseline, study.folder / "composites", change_map)
        write_change_map(options, progress)
    audit = AUDIT.read_existing(study.folder / "audit-1" / "summary.json").get("finding")
    audit = audit or audit_study(study, baseline, progress).finding
    lines = [
        f"Audit     {audit['headline']}",
        _INDENT + audit["effect"],
        _INDENT + f"Truth: {truth['late_installations']} arrays are newer than their labels.",
    ]
    year = Year(str(study.read_settings().scenes_from), scenes=study.folder / "scenes")
    try:
        cover = check_land_cover(study, year, progress).finding
    except ModuleNotFoundError as error:
        lines.append(f"Cover     not checked: it needs the learning extra ({error.name})")
    else:
        lines.append(f"Cover     Near the town, {cover['headline']}")
        lines.append(_INDENT + cover["effect"])
        lines.append(_INDENT + f"Truth: {truth['false_footprints']} footprints are false.")
    return [line for line in lines if line.strip()]
