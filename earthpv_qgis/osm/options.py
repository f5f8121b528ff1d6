"""The options of the jobs that download vector data."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from ..core import shared_options as shared
from ..core.enums import OVERPASS, BuildingSource
from ..core.job_options import JobOptions, Option, PathLike

if TYPE_CHECKING:
    from ..storage.vector_layers import LayerLike


@dataclass(frozen=True)
class FetchBuildingsOptions(JobOptions):
    """Downloads the building footprints of an area into one file per cell, skipping the parts of
    the source that lie elsewhere. Run it again to resume, or to add an area.

    Credit the source, and check its licence before you publish footprints.
    """

    area: Annotated[LayerLike, shared.DOWNLOAD_AREA]
    output: Annotated[PathLike, Option("Buildings", "output_directory")]
    """Receives one GeoParquet file per cell, and manifest.json."""
    _: KW_ONLY
    source: Annotated[BuildingSource | str, Option("Source")] = BuildingSource.VIDA
    """The footprint dataset. Use the same for training and scoring."""
    country: Annotated[str, Option("Country")] = ""
    """For VIDA: three-letter codes, such as PAK. In QGIS they are looked up if empty."""
    address: Annotated[str | None, Option("Address", advanced=True)] = None
    """A mirror: a GeoParquet file or URL, Overture's bucket, or an Overpass server."""
    retries: Annotated[int, shared.RETRIES] = 4


@dataclass(frozen=True)
class FetchSolarOptions(JobOptions):
    """Gets the solar ways, relations and nodes of an area from OpenStreetMap, each once and
    without solar thermal. The data is © OpenStreetMap contributors, under the ODbL.

    A failed or partial response writes nothing. If the output exists, the log lists what changed,
    and a response that lacks over a fifth of its features is rejected.
    """

    area: Annotated[LayerLike, shared.DOWNLOAD_AREA]
    output: Annotated[PathLike, Option("Mapped PV", "output_vector", geometry="any")]
    """A vector file of polygons and points with osm_id, placement and tags."""
    _: KW_ONLY
    saved: Annotated[PathLike | None, Option("Saved file", "file", name="FILE")] = None
    """An .osm, GeoJSON or Overpass file to read instead of querying the server."""
    endpoint: Annotated[str, Option("Overpass server", advanced=True)] = OVERPASS
    """The interpreter URL of an Overpass server."""
    retries: Annotated[int, shared.RETRIES] = 3
    accept_fewer: Annotated[bool, Option("Accept a much smaller reply", advanced=True)] = False
    """Replace the output even if over a fifth of its features are gone."""
