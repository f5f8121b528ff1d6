"""Describes the input file or season of each pipeline step, for display."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import InputError
from ..storage.documents import read_json
from .capacity_settings import ReportSettings
from .settings import StudySettings
from .study import Study


@dataclass(frozen=True)
class StepSource:
    name: str
    """The name of a file with its layer, of a directory, or of the download service."""
    season: tuple[str, ...] = ()
    """The first and last day, if the imagery states them."""


def describe_step_sources(study: Study) -> dict[str, StepSource]:
    """Return the source of each step and of the area. It is valid for the steps that are done."""
    settings = study.read_settings()
    buildings = StepSource(_describe_input(settings, "buildings"))
    season = _read_season(settings.get_input("imagery"))
    imagery = _describe_input(settings, "imagery")
    scored = StepSource("" if season else imagery, season)
    is_scored = _read_json_field(study.folder / "capacity" / "summary.json", "model_fingerprint")
    return {
        "area": StepSource(_describe_input(settings, "area")),
        "buildings": buildings,
        "imagery": StepSource(imagery, season),
        "training": scored,
        "scores": scored,
        "regions": StepSource(", ".join(settings.get_region_titles().values())),
        "reporting": StepSource(_describe_report(ReportSettings.from_study(study))),
        "capacity": scored if is_scored else buildings,
    }


def _describe_report(settings: ReportSettings) -> str:
    parts = [settings.place]
    if settings.kwh_per_kwp:
        parts.append(f"{settings.kwh_per_kwp:,.0f} kWh/kWp")
    if settings.register_mwp:
        parts.append(f"{settings.register_mwp:,g} MWp")
    parts += [Path(path).name for path in (settings.yield_raster, settings.register) if path]
    return ", ".join(filter(None, parts))


def _describe_input(settings: StudySettings, role: str) -> str:
    file, _, layer = (settings.get_input(role) or "").partition("|layername=")
    path = Path(file)
    original = settings.copied_from.get(role)
    if original and path.parent.name == "inputs":
        return original
    name = f"{path.name} ({layer})" if layer else path.name
    service = _read_json_field(path / "manifest.json", "source") if role == "buildings" else None
    return f"{name} ({service})" if service else name


def _read_season(source: str | None) -> tuple[str, ...]:
    if not source:
        return ()
    days = _read_json_field(Path(source) / "manifest.json", "days")
    if isinstance(days, list):  # avoids opening every cell of a country
        return tuple(map(str, days))
    with suppress(InputError, ModuleNotFoundError):  # the run reports the error
        from ..imagery.mosaic import Imagery

        return Imagery.open(source, None).get_date_range() or ()
    return ()


def _read_json_field(document: Path, key: str) -> object:
    with suppress(InputError):
        return read_json(document, "").get(key)
    return None
