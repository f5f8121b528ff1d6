"""The options of the jobs that create reviews and import their ratings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from ..core import shared_options as shared
from ..core.enums import REVIEW_CELLS, REVIEW_ROOFS, Design, ExportFormat, Label, VersionOrder
from ..core.job_options import JobOptions, Option, PathLike

if TYPE_CHECKING:
    from ..core.aerial_imagery import AerialImagery
    from ..storage.vector_layers import LayerLike

BLOCK_SIZE_RANGE_M = 50, 1000
MARGIN_RANGE_M = 0, 5000
_EXPORT_FILTER = "GeoJSON (*.geojson);;KML (*.kml);;Shapefile (*.shp);;GeoPackage (*.gpkg)"


@dataclass(frozen=True)
class DrawReviewOptions(JobOptions):
    """Draws random roofs or blocks to rate and measure in QGIS, JOSM or a spreadsheet. An existing
    review is never replaced.

    The capacity sample is drawn from every footprint, hides the scores, can be stopped at any
    point, and gives the total. It needs about 600 roofs with scores, and 1,500 from footprints
    alone. Blocks come with it, for the PV that belongs to no footprint. The block sample has only
    blocks, in which every panel is mapped, and needs no more than an area. Random cells show every
    flagged roof of some cells: they measure precision, and give no total.
    """

    scores: Annotated[PathLike | None, shared.SCORES] = None
    training: Annotated[PathLike | None, shared.TRAINING] = None
    output: Annotated[PathLike | None, Option("Review", "output_directory")] = None
    """Receives review.gpkg, and the directory tiles to send out. Optional with `extend`."""
    _: KW_ONLY
    buildings: Annotated[LayerLike | None, shared.UNSCORED_BUILDINGS] = None
    area: Annotated[LayerLike | None, shared.UNSCORED_AREA] = None
    """With `buildings`: use only those inside these polygons. Or alone, for a block sample."""
    extend: Annotated[PathLike | None, Option("Review to add a wave to", "directory")] = None
    """A review to add a wave to. If `output` is another directory, a copy there gets the wave."""
    orthophoto: Annotated[AerialImagery | PathLike | None, Option("Orthophoto", "aerial")] = None
    """Imagery of 0.5 m or finer that may be analysed. The aerial model looks at up to 20,000 roofs
    on it, and the wave needs fewer roofs for the same interval. Needs PyTorch and timm."""
    aerial_model: Annotated[PathLike | None, Option("Aerial model", "directory", advanced=True)] = (
        None
    )
    """A directory aerial-model-… of a review. If empty, the traces of `extend` train one."""
    weights: Annotated[str | None, shared.WEIGHTS] = None
    pv: Annotated[LayerLike | None, shared.MAPPED_PV] = None
    """Mapped PV. Blocks that have some are drawn more often; random cells mark its roofs."""
    candidates: Annotated[LayerLike | None, Option("Candidates", geometry="any", advanced=True)] = (
        None
    )
    """Outlines or points where PV is suspected. Blocks that have some are drawn more often."""
    design: Annotated[Design | str, Option("Design")] = Design.CAPACITY
    """The sampling design. The capacity sample and the block sample give a total."""
    roofs: Annotated[int, Option("Roofs in a capacity sample", limits=(0, 50_000))] = REVIEW_ROOFS
    """The sample size. Four times as many roofs halve the interval of the panel area. With
    `extend`, 0 adds only blocks."""
    block_count: Annotated[int | None, Option("Blocks", limits=(0, 50_000))] = None
    """The blocks of a block sample, or of a capacity sample's check for PV off the footprints; 0
    leaves that check out. The default is 300, but `extend` adds none to a check that covers the
    area. More than the area has makes a census."""
    block_size_m: Annotated[
        float | None, Option("Block size, m", limits=BLOCK_SIZE_RANGE_M, advanced=True)
    ] = None
    """The side of a block, rounded to divide 1 km. The default is that of `extend`, or 250."""
    cells: Annotated[int, Option("Number of random cells", limits=(1, 500), advanced=True)] = (
        REVIEW_CELLS
    )
    """The sample size of the random cells design."""
    seed: Annotated[int, shared.SEED] = 0
    label: Label | str = Label.PARCEL
    """With `buildings`: whether panels in yards count."""


@dataclass(frozen=True)
class ImportReviewOptions(JobOptions):
    """Reads one reviewer's verdicts and panel areas from tiles saved by JOSM, from GeoJSON or from
    CSV; or everyone's from a copy of review.gpkg or from MapRoulette's CSV export. It updates the
    review's results, and tiles/second-look.csv with the roofs that need another rating. Roofs and
    blocks are matched by their earthpv:id.

    Importing a file twice changes nothing, and other reviewers' verdicts are kept. An area that
    cannot belong to its roof is rejected by the roof's number, and the rest of the file is
    imported. If any file is unreadable, nothing is imported.
    """

    review: Annotated[PathLike, Option("Review", "directory")]
    """The output of Draw a review."""
    files: Annotated[PathLike | Sequence[PathLike], Option("Files", "files")]
    """The returned .osm, GeoJSON, spreadsheet or review.gpkg files, or directories of them."""
    reviewer: Annotated[str, Option("Reviewer")] = ""
    """Who rated the roofs. A review.gpkg and MapRoulette's export name their own reviewers."""
    _: KW_ONLY
    imagery: Annotated[str, Option("Imagery")] = ""
    """The name of the imagery that the roofs were rated on."""
    imagery_date: Annotated[str, Option("Date of that imagery")] = ""
    """The capture date, as YYYY-MM-DD, of each rating that has none from its row or the layer."""
    before_date: Annotated[str, Option("Date of the earlier imagery")] = ""
    """The baseline date for growth, if the files say which panels were already there."""
    panel_layer: Annotated[LayerLike | None, Option("Panel layer", geometry="any")] = None
    """The outlines for the verdict mapped: any PV layer, such as a pull from OpenStreetMap. In a
    study whose imagery may be traced into OpenStreetMap, leave it empty: the dock fetches them."""
    imagery_date_layer: Annotated[LayerLike | None, Option("Capture dates", advanced=True)] = None
    """Polygons with a field `date`. They date each rating that has no earthpv:imagery_date."""
    file_version: Annotated[VersionOrder | str, Option("Version of the file", advanced=True)] = (
        VersionOrder.AUTO
    )
    """Whether a file is newer or older than its sender's earlier one, or separate from it. By
    default the one saved later stands, and the job stops to ask if the evidence conflicts."""


@dataclass(frozen=True)
class ExportReviewOptions(JobOptions):
    """Writes a review as a MapRoulette challenge, or as the polygons for which to order imagery.

    A challenge has a task for each roof or block that is unanswered, or needs a second look or the
    audit. It holds no score and no footprint. Import verdicts reads the challenge's CSV export.
    An order covers each roof and block that lacks private imagery, and is reported in km².
    """

    review: Annotated[PathLike, Option("Review", "directory")]
    """The output of Draw a review."""
    output: Annotated[PathLike, Option("Export", "output_file", file_filter=_EXPORT_FILTER)]
    """A challenge is line-delimited GeoJSON. An order is GeoJSON, KML, Shapefile or GeoPackage."""
    _: KW_ONLY
    export_format: Annotated[ExportFormat | str, Option("Export as")] = ExportFormat.MAPROULETTE
    """A challenge is for imagery that may be traced into OpenStreetMap."""
    margin_m: Annotated[float, Option("Margin of an order, m", limits=MARGIN_RANGE_M)] = 100.0
    """The distance by which an order extends beyond each roof and block."""
    order_all: Annotated[bool, Option("Order everything again", advanced=True)] = False
    """Also order the roofs and blocks that have private imagery, as after a cloudy delivery."""


@dataclass(frozen=True)
class ExportLeadsOptions(JobOptions):
    """Writes the highest-scoring flagged roofs that OpenStreetMap lacks as a MapRoulette challenge
    file. Each task is a bare point: mappers trace what they see, and there is nothing in the file
    to upload.
    """

    scores: Annotated[PathLike, shared.SCORES]
    training: Annotated[PathLike, shared.TRAINING]
    pv: Annotated[LayerLike, shared.MAPPED_PV]
    output: Annotated[
        PathLike, Option("Challenge", "output_file", file_filter="GeoJSON (*.geojson)")
    ]
    """Line-delimited GeoJSON, one task per line."""
    _: KW_ONLY
    limit: Annotated[int, Option("Most leads", limits=(1, 1_000_000))] = 5000
    """The maximum number of leads. The highest scores are kept."""


@dataclass(frozen=True)
class RevisitReviewOptions(JobOptions):
    """The new review hides the first one's ratings, and gives both the new total and the growth."""

    review: PathLike
    """A capacity sample that has been rated. It is not modified."""
    output: PathLike
    """A new directory."""
