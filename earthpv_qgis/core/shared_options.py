"""The options that several jobs have in common."""

from dataclasses import replace

from .enums import PLANETARY_COMPUTER, Reflectance
from .job_options import Option

LATEST_REVIEW = "<latest review>"
"""The `study_path` that selects the review of the study's last estimate."""

SEED = Option("Seed", "integer", "The same seed and inputs give the same result.", advanced=True)
RETRIES = Option(
    "Retries",
    "integer",
    "How often a failed request is retried, with exponential backoff.",
    limits=(0, 10),
    advanced=True,
)
SCHEDULER = Option(
    "Dask scheduler",
    help="A Dask scheduler, such as tcp://host:8786. Its workers must see the same paths.",
    advanced=True,
)
WEIGHTS = Option(
    "Pretrained weights",
    help="A name on Hugging Face, or a directory with model.safetensors. Default: timm's a1_in1k.",
    advanced=True,
)
DOWNLOAD_AREA = Option("Area", help="Polygons: a quadrat, a town or a country.")
BUILDINGS = Option(
    "Buildings",
    "footprints",
    "Footprint polygons in any CRS. Invalid ones are repaired, or skipped and counted.",
)
BUILDINGS_LAYER = replace(BUILDINGS, type="layer")
MAPPED_PV = Option(
    "Mapped PV",
    help="Solar features with their OpenStreetMap tags, if any. Only polygons give area. "
    "Solar thermal is excluded, and overlaps count once.",
    geometry="any",
)

IMAGERY = Option(
    "Sentinel-2 composite",
    "imagery",
    "A composite with bands B02 to B08, B8A, B11 and B12: named, or else in this order.",
    name="COMPOSITE",
)
REFLECTANCE = Option(
    "Reflectance is stored as",
    "text",
    "Needed only if the metadata and the pixels leave it ambiguous. One of auto, unit (0 to 1), "
    "scaled (× 10,000), offset (× 10,000 + 1,000) and uint16 (× 65,535), or any factor and "
    "offset, such as 1000 or 20000+2000. It is checked against the pixels.",
    name="REFLECTANCE",
    default=Reflectance.AUTO.value,
    advanced=True,
)
SCENE_REFLECTANCE = replace(REFLECTANCE, label="Local scenes store reflectance as")
CATALOGUE = Option(
    "STAC catalogue",
    "text",
    f"The URL of a STAC API. Planetary Computer is {PLANETARY_COMPUTER}",
    advanced=True,
)
COLLECTION = Option("Collection", "text", "The STAC collection of L2A scenes.", advanced=True)
SCENES = Option(
    "Local scenes",
    "directory",
    "A directory of L2A scenes, SAFE or one file per band, to use instead of the catalogue.",
    advanced=True,
)

MODEL = Option(
    "Model",
    "file",
    "The model.json of a training, or the earthpv scripts' model_full.json.",
    study_path="training/model.json",
)
ALLOW_OTHER_RECIPE = Option(
    "Allow imagery of another kind",
    help="Score imagery of another recipe, season or brightness than the model's, with a warning.",
    advanced=True,
)
SCORES = Option("Scores", "directory", "The output of Score a region.", study_path="scores")
TRAINING = Option(
    "Training", "directory", "The directory of the model behind `scores`.", study_path="training"
)
UNSCORED_BUILDINGS = Option(
    "or buildings alone", "footprints", "Footprints to use instead of `scores` and `training`."
)
UNSCORED_AREA = Option("Area", help="With `buildings`: use only those inside these polygons.")
REVIEW = Option("Review", "directory", study_path=LATEST_REVIEW)
