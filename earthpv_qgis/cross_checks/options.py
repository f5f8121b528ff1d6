"""The options of the cross-check jobs: change, land cover and aerial imagery."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated

from ..core import shared_options as shared
from ..core.enums import (
    AERIAL_AUGMENTATION,
    CHANGE_STEPS,
    NDVI_PREFIX,
    Architecture,
    Augmentation,
    Reflectance,
)
from ..core.job_options import JobOptions, Option, PathLike

if TYPE_CHECKING:
    from ..core.aerial_imagery import AerialImagery
    from ..imagery.mosaic import Imagery
    from ..storage.vector_layers import LayerLike
    from .land_cover.ndvi_extraction import Year

_CAPACITY = Option(
    "Estimate",
    "directory",
    "The output of Estimate capacity. The finding is then stated relative to that estimate.",
    study_path="capacity",
)
_REPORT = Option(
    "Report",
    "output_file",
    "An HTML file with the finding, and the roofs with the most capacity at stake.",
    file_filter="HTML files (*.html)",
)
_PREFIX = Option(
    "Prefix", help="The prefix of the time-step columns, which end in their number.", required=True
)
_CHIPS = Option(
    "Chips",
    "directory",
    "Images in the subdirectories pv and no_pv. End each name in _X_Y for a spatial split.",
)
_GSD = Option("Metres per pixel", name="GSD", limits=(0.02, 1))


@dataclass(frozen=True)
class DetectChangeOptions(JobOptions):
    """Maps where two composites differ, after matching their brightness and position. The map
    shows where to look: it is not growth, and gives no MWp. Without a model it finds change of
    every kind, and needs no PyTorch.

    With a model it finds the change that the model was trained on, and falls back to the
    unsupervised result in each scene or cell where its confidence is low. Band 2 and the
    .change.json file beside the map say which was used.
    """

    before: Annotated[Imagery | PathLike, Option("Earlier composite", "composite")]
    """The earlier ten-band composite."""
    after: Annotated[Imagery | PathLike, Option("Later composite", "composite")]
    """The later ten-band composite, of the same season."""
    output: Annotated[PathLike, Option("Changed pixels (not growth)", "output_raster")]
    """A GeoTIFF on the grid of `after`. Band 1 is 1 where changed and 0 where not. Band 2 is 1 for
    unsupervised, 2 for the model, and 0 where either date has no data."""
    _: KW_ONLY
    model: Annotated[PathLike | None, Option("Model", "directory")] = None
    """The output of Train a change detector."""


@dataclass(frozen=True)
class TrainChangeOptions(JobOptions):
    """Trains a small network on one kind of change, such as new panels, from a few labelled pairs
    of scenes. Each scene is left out in turn to measure sensitivity, specificity and kappa, and to
    set the confidence below which the model is not used.

    Choose scenes that differ from one another. Needs PyTorch.
    """

    pairs: Annotated[PathLike, Option("Labelled scenes", "directory")]
    """A subdirectory per scene, with before.tif, after.tif, and either change.tif (1 where
    changed, 0 where not) or polygons such as change.gpkg."""
    output: Annotated[PathLike, Option("Change detector", "output_directory")]
    """Receives model.safetensors, scenes.csv, summary.json and report.html."""
    _: KW_ONLY
    reflectance: Annotated[str | float, shared.REFLECTANCE] = Reflectance.AUTO.value
    steps: Annotated[int, Option("Training steps", limits=(20, 50_000), advanced=True)] = (
        CHANGE_STEPS
    )
    """The number of training steps per network."""
    seed: Annotated[int, shared.SEED] = 0


@dataclass(frozen=True)
class AuditLabelsOptions(JobOptions):
    """Finds quadrat roofs that have no mapped PV, but changed toward PV between the date of the
    mapping imagery and the composite that the model was trained on. It gives the MWp that they
    would add, and changes no label.

    Save the output as a directory of the study, and its roofs are a queue in the Review tab.
    """

    training: Annotated[PathLike, shared.TRAINING]
    """The output of Train the classifier, which holds the labels and the later spectra."""
    before: Annotated[
        Imagery | PathLike, Option("Composite from the mapping imagery's date", "composite")
    ]
    """A ten-band composite from the date of the mapping imagery."""
    output: Annotated[PathLike, Option("Audit", "output_directory")]
    """Receives summary.json, suspects.csv, audit.html and the queue."""
    _: KW_ONLY
    capacity: Annotated[PathLike | None, _CAPACITY] = None


@dataclass(frozen=True)
class NdviSeriesOptions(JobOptions):
    """Adds a year of cloud-free, gap-filled NDVI to footprints or points. A feature that is clear
    in fewer than half of the steps gets NULL.

    In Processing, give one source of features. A training directory or a land-cover layer gives
    labelled examples for Train land cover; scores give the flagged roofs to explain.
    """

    features: Annotated[
        LayerLike, Option("Footprints or points", name="INPUT", geometry="any", required=False)
    ]
    """Polygons, which are averaged by exact area, or points, which take their pixel."""
    year: Year
    """The first day, the number of steps, and the source of the scenes."""
    output: Annotated[PathLike | None, Option("NDVI series", "sink", geometry="any")] = None
    """The features with start_date, steps_seen, ndvi_01 …, and label for examples."""


@dataclass(frozen=True)
class TrainLandCoverOptions(JobOptions):
    """Learns land-cover classes from labelled NDVI series, then learns to find the smallest
    realistic change in one season that would give a series another class.

    The report gives its accuracy on held-out locations. Name the class of buildings roof, to get
    the MWp at stake from Explain land cover. Needs PyTorch.
    """

    series: Annotated[LayerLike, Option("Labelled series", geometry="optional")]
    """A table or layer with a row per series. Rows of one location are held out together."""
    label_field: Annotated[str, Option("Class field", "field", parent="SERIES", default="label")]
    """The field that holds the class. Each class needs 12 series."""
    output: Annotated[PathLike, Option("Land-cover model", "output_directory")]
    """Receives model.safetensors, summary.json and report.html."""
    _: KW_ONLY
    prefix: Annotated[str, _PREFIX] = NDVI_PREFIX
    ablation: Annotated[bool, Option("Run the ablation", advanced=True)] = True
    """Also train without each of the three losses, which takes twice as long."""
    seed: Annotated[int, shared.SEED] = 0


@dataclass(frozen=True)
class ExplainLandCoverOptions(JobOptions):
    """Gives each series a class, and a counterfactual: what would have to differ, and when, for it
    to be another class. Run it on the series of the flagged roofs, to find footprints that are
    fields or trees, and the MWp that their scores put on them. It changes no score or capacity.

    While the output is on the map, the inspector plots both series. Needs PyTorch.
    """

    series: Annotated[LayerLike, Option("Series", geometry="optional")]
    """NDVI series with the model's number of steps and starting month."""
    model: Annotated[PathLike, Option("Model", "directory")]
    """The output of Train land cover."""
    output: Annotated[PathLike | None, Option("Land cover", "sink", geometry="optional")] = None
    """The input with cover, p_cover, and the counterfactual: cf_cover, cf_text, cf_01 …. Scored
    roofs also get kwp_at_stake."""
    _: KW_ONLY
    prefix: Annotated[str, _PREFIX] = NDVI_PREFIX
    training: Annotated[PathLike | None, shared.TRAINING] = None
    """The Sentinel-2 model's directory. Its quadrats calibrate the MWp at stake."""
    capacity: Annotated[PathLike | None, _CAPACITY] = None
    report: Annotated[PathLike | None, _REPORT] = None


@dataclass(frozen=True)
class TrainAerialOptions(JobOptions):
    """Learns to detect panels on high-resolution imagery, from directories of chips, or from any
    raster layer that a study's quadrats, its review or both label. Its skill is measured on
    held-out locations.

    Needs PyTorch and timm. The first run downloads a ResNet's weights, 47 MB by default.
    """

    output: Annotated[PathLike, Option("Aerial model", "output_directory")]
    """Receives model.safetensors, chips.csv, summary.json and report.html."""
    chips: Annotated[PathLike | None, _CHIPS] = None
    gsd_m: Annotated[float | None, _GSD] = None
    """The ground sample distance of the chips. If empty, an orthophoto is cropped at 0.2."""
    _: KW_ONLY
    orthophoto: Annotated[AerialImagery | PathLike | None, Option("or an orthophoto", "aerial")] = (
        None
    )
    """A raster of about 0.5 m or finer, from about the date that the quadrats were mapped on."""
    training: Annotated[PathLike | None, Option("and a training folder", "directory")] = None
    """The output of Train the classifier. Its quadrats label `orthophoto`."""
    review: Annotated[
        PathLike | Sequence[PathLike] | None, Option("or a review, or both", "directory")
    ] = None
    """A capacity review. Its included roofs with a clear verdict label `orthophoto`."""
    imagery_date: Annotated[date | str | None, Option("Date of the orthophoto", "text")] = None
    """The date of `orthophoto`, as YYYY-MM-DD. Needed with `review`, to exclude verdicts that may
    not hold on that date."""
    architecture: Annotated[Architecture | str, Option("Model", advanced=True)] = (
        Architecture.RESNET18
    )
    """The feature extractor. The scattering transform needs no download."""
    augmentation: Annotated[Augmentation | str, Option("Augmentation", advanced=True)] = (
        AERIAL_AUGMENTATION
    )
    """Applied to half of the training views. Chips are always rotated and mirrored too."""
    weights: Annotated[str | None, shared.WEIGHTS] = None
    tune: Annotated[bool, Option("Fine-tune", advanced=True)] = False
    """Also train the ResNet's third stage. Only one fold is then tested."""
    target: Annotated[
        AerialImagery | PathLike | None, Option("Target imagery", "aerial", advanced=True)
    ] = None
    """Unlabelled imagery to adapt to by Deep CORAL, which implies `tune`.

    An orthophoto, or a directory of chips."""
    seed: Annotated[int, shared.SEED] = 0


@dataclass(frozen=True)
class ScoreAerialOptions(JobOptions):
    """Adds to each footprint how much it looks like PV on an orthophoto, resampled to the model's
    ground sample distance. It is a second opinion, never a verdict, and enters no capacity.

    On scored roofs it finds those on which it disagrees with the Sentinel-2 model, and the MWp at
    stake. With a queue directory in the study, they go to the Review tab. Needs PyTorch and timm.
    """

    buildings: Annotated[LayerLike, shared.BUILDINGS_LAYER]
    """Footprints in any CRS. To compare the models they need p_roofclf, and either flagged or
    `training`."""
    orthophoto: Annotated[AerialImagery | PathLike, Option("Orthophoto", "aerial")]
    """A raster, or in QGIS a tile service, at most five times coarser than the model's chips."""
    model: Annotated[PathLike, Option("Model", "directory")]
    """The output of Train on aerial imagery."""
    output: Annotated[PathLike | None, Option("Roofs on aerial imagery", "sink")] = None
    """The input, in order, with p_aerial, and unfamiliar for roofs unlike the training chips; NULL
    without imagery. Scored roofs also get kwp_at_stake."""
    _: KW_ONLY
    training: Annotated[PathLike | None, shared.TRAINING] = None
    """The Sentinel-2 model's directory. It gives the threshold, and calibrates the MWp at stake."""
    capacity: Annotated[PathLike | None, _CAPACITY] = None
    queue: Annotated[PathLike | None, Option("Queue", "output_directory")] = None
    """A new directory, which receives the disagreements with p_roofclf as a review."""
    report: Annotated[PathLike | None, _REPORT] = None


@dataclass(frozen=True)
class ShiftBenchmarkOptions(JobOptions):
    """Shows when not to trust an aerial model: how F1 and the four rates change with the ground
    sample distance, the acquisition and the location, for each model and augmentation.

    Without paired chips the acquisition shift is simulated, and the report says so. On 400 chips
    each augmentation and seed takes about 15 s. Needs PyTorch and timm.
    """

    chips: Annotated[PathLike, _CHIPS]
    gsd_m: Annotated[float, _GSD]
    """The ground sample distance of the chips."""
    output: Annotated[PathLike, Option("Benchmark", "output_directory")]
    """Receives runs.csv, summary.json and report.html."""
    _: KW_ONLY
    paired: Annotated[PathLike | None, Option("Paired chips", "directory")] = None
    """Chips of the same locations under the same names, from another provider."""
    architectures: Annotated[Sequence[Architecture | str], Option("Models")] = (
        Architecture.RESNET18,
    )
    """The feature extractors to compare."""
    augmentations: Annotated[Sequence[Augmentation | str], Option("Augmentations")] = tuple(
        Augmentation
    )
    """The augmentations to compare."""
    seeds: Annotated[int, Option("Seeds", limits=(1, 20))] = 3
    """The number of repetitions of each run, each with other splits."""
    weights: Annotated[str | None, shared.WEIGHTS] = None
    tune: Annotated[bool, Option("Fine-tune too", advanced=True)] = False
    """Also fine-tune each ResNet, and with the first augmentation adapt it by Deep CORAL. It takes
    five times as long."""
