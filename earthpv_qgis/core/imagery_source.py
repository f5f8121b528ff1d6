"""A source of high-resolution imagery, and the uses that its licence class permits."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from datetime import date
from typing import Any

import shapely

from .enums import Choice
from .errors import InputError
from .urls import API_KEY_PLACEHOLDER, list_possible_keys, mask_api_keys

DEFAULT_MAX_ZOOM = 19
"""For tiles of unknown depth. Beyond it, many providers send grey tiles."""
_PUBLIC_OPTIONS = frozenset(
    [
        "provider",
        "layers",
        "styles",
        "format",
        "crs",
        "bands",
        "tileMatrixSet",
        "tileDimensions",
        "tilePixelRatio",
    ]
)
_MAX_CAPTURE_SPAN_DAYS = 366
_OSM_ONLY_HOST = re.compile(
    r"://[^/?]*(arcgisonline\.com|maptiles\d*\.arcgis\.com|basemaps-api\.arcgis\.com"
    r"|virtualearth\.net|mapbox\.com)(:\d+)?/",
    re.IGNORECASE,
)


class LicenceClass(Choice):
    OPEN = "open"
    OSM_ONLY = "osm_only"
    PRIVATE = "private"


class Route(Choice):
    """Where the panels are traced."""

    QGIS = "qgis"
    OPENSTREETMAP = "openstreetmap"


class SourceType(Choice):
    """The meaning of `ImagerySource.address`."""

    FILE = "file"
    """A raster that GDAL opens: a path relative to the study, or the URL of a COG."""
    DIRECTORY = "directory"
    """A directory of such rasters, relative to the study."""
    XYZ = "xyz"
    """A tile URL template, in the syntax of QGIS, JOSM or the Editor Layer Index."""
    WMS = "wms"
    """A GetMap URL template with {proj}, {bbox}, {width} and {height}."""
    WMTS = "wmts"
    """The URL of the capabilities document. `provider_options` select the layer."""
    LAYER = "layer"
    """The URI for another raster provider of QGIS, which `provider_options` name."""
    SIMULATED = "simulated"
    """The demo's true arrays, relative to the study, from which an orthophoto is rendered in
    `coverage`. The provider option `layers` is "before" for the baseline date."""


@dataclass(frozen=True)
class ImagerySource:
    """The default instance stands for a study without imagery."""

    name: str = ""
    source_type: SourceType = SourceType.XYZ
    address: str = ""
    """API keys are masked. Empty if only the name is known, as for an editor's Bing layer."""
    licence_class: LicenceClass | None = None
    """None until the user states it. Such imagery is neither cached nor printed."""
    licence: str = ""
    """The name or URL of the licence."""
    attribution: str = ""
    coverage: shapely.Geometry | None = None
    """In longitude and latitude. None if it is global or unknown."""
    max_zoom: int | None = None
    first_date: str = ""
    last_date: str = ""
    """The capture period, as YYYY-MM-DD."""
    allows_osm_tracing: bool = True
    """The user's statement, which `may_trace_into_osm` overrides for two licence classes."""
    allows_analysis: bool = False
    allows_printing: bool = False
    """The user's statements on private imagery. Read `may_analyse` and `may_print`."""
    provider_options: tuple[tuple[str, str], ...] = ()
    dated_coverages: tuple[tuple[shapely.Geometry, str], ...] = ()
    """The parts of `coverage` whose files state a capture date, each with that date."""
    editor_id: str = ""
    """Its id in the Editor Layer Index, by which JOSM and iD know it."""
    is_address_verified: bool = False
    """Whether a public catalogue or the user states that `address` has no key but `api_keys`."""
    api_keys: tuple[str, ...] = ()
    """The substrings of `address` that are marked as secret. A study never stores them."""

    @property
    def route(self) -> Route:
        return Route.OPENSTREETMAP if self.licence_class is LicenceClass.OSM_ONLY else Route.QGIS

    @property
    def may_trace_into_osm(self) -> bool:
        """Whether its traces may be uploaded, and its name be a changeset's source."""
        if self.licence_class in (LicenceClass.OSM_ONLY, LicenceClass.PRIVATE):
            return self.licence_class is LicenceClass.OSM_ONLY
        return self.allows_osm_tracing

    @property
    def may_cache(self) -> bool:
        """Whether its pixels may be stored on disk, which analysis implies."""
        return self.may_analyse

    @property
    def may_analyse(self) -> bool:
        return self._permits(self.allows_analysis)

    @property
    def may_print(self) -> bool:
        return self._permits(self.allows_printing)

    def require_analysis_permission(self) -> None:
        """Raise InputError if its licence class forbids running a model on it.

        Without a class, the user's choice of this imagery as a job's input is their statement.
        """
        if self.licence_class is not None and not self.may_analyse:
            raise InputError(
                f"The licence class of {self.name}, {self.licence_class.value}, does not allow "
                "running a model on it. Choose other imagery. If a licence of your own allows it, "
                "state that in the EarthPV panel, under Imagery… > Edit…."
            )

    def _permits(self, is_stated: bool) -> bool:
        is_private = self.licence_class is LicenceClass.PRIVATE
        return self.licence_class is LicenceClass.OPEN or (is_private and is_stated)

    @property
    def is_local(self) -> bool:
        """Whether `address` is a path on this computer."""
        has_path = self.source_type in (SourceType.FILE, SourceType.DIRECTORY, SourceType.SIMULATED)
        return has_path and "://" not in self.address

    @property
    def capture_date(self) -> str:
        """The midpoint of the capture period; "" if that is open-ended or exceeds a year."""
        if not (self.first_date and self.last_date):
            return ""
        first, last = map(date.fromisoformat, (self.first_date, self.last_date))
        is_short = (last - first).days <= _MAX_CAPTURE_SPAN_DAYS
        return (first + (last - first) / 2).isoformat() if is_short else ""

    @property
    def needs_credentials(self) -> bool:
        """Whether a key or a password is masked."""
        values = (value for _, value in self.provider_options)
        return any(API_KEY_PLACEHOLDER in text for text in (self.address, *values))

    def mask_credentials(self) -> ImagerySource:
        options = tuple(
            (key, value if key in _PUBLIC_OPTIONS else API_KEY_PLACEHOLDER)
            for key, value in self.provider_options
        )
        address = self.address
        for api_key in sorted(self.api_keys, key=len, reverse=True):
            address = address.replace(api_key, API_KEY_PLACEHOLDER)
        if self.api_keys or not (self.is_local or self.is_address_verified):
            address = mask_api_keys(address)
        return replace(self, address=address, provider_options=options, api_keys=())

    def mark_possible_keys(self) -> ImagerySource:
        """Add to `api_keys` every possible key in the path of a private, unverified `address`."""
        is_private = self.licence_class is LicenceClass.PRIVATE
        if not is_private or self.is_local or self.is_address_verified:
            return self
        return replace(self, api_keys=self.api_keys + list_possible_keys(self.address))

    def to_document(self) -> dict[str, Any]:
        """Return the JSON object that a study stores. It holds no key and no password."""
        masked = self.mask_credentials()
        names = [each.name for each in fields(self) if each.name != "api_keys"]
        return {name: getattr(masked, name) for name in names} | {
            "source_type": self.source_type.value,
            "licence_class": self.licence_class and self.licence_class.value,
            "coverage": _to_wkt(self.coverage),
            "dated_coverages": [[_to_wkt(part), day] for part, day in self.dated_coverages],
            "provider_options": dict(masked.provider_options),
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> ImagerySource:
        """Parse the result of `to_document`, ignoring unknown and null keys."""
        parsers: dict[str, Any] = {
            "source_type": SourceType,
            "licence_class": LicenceClass,
            "coverage": shapely.from_wkt,
            "dated_coverages": lambda rows: tuple((shapely.from_wkt(w), day) for w, day in rows),
            "provider_options": lambda options: tuple(options.items()),
        }
        keys = [each.name for each in fields(cls) if document.get(each.name) is not None]
        return cls(**{k: parsers[k](document[k]) if k in parsers else document[k] for k in keys})


def _to_wkt(geometry: shapely.Geometry | None) -> str | None:
    return shapely.to_wkt(geometry, rounding_precision=-1)


def select_covering_sources(
    sources: Iterable[ImagerySource], geometry: shapely.Geometry
) -> list[ImagerySource]:
    """Return the `sources` that may show any part of `geometry`, in their order."""
    return [each for each in sources if each.coverage is None or each.coverage.intersects(geometry)]


def is_osm_only_address(address: str) -> bool:
    """Return whether `address` is a basemap of Esri, Bing or Mapbox."""
    return bool(_OSM_ONLY_HOST.search(address))


def is_keyless_bing_address(address: str) -> bool:
    """Return whether `address` requests Bing's tiles without a key, which Microsoft forbids."""
    has_key = re.search(r"[?&](key|token)=[^&]", address, re.IGNORECASE)
    return "virtualearth.net" in address.lower() and not has_key
