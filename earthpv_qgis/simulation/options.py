"""The options of `create_demo`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from ..core import shared_options as shared
from ..core.enums import DEMO_SEED
from ..core.job_options import JobOptions, Option, PathLike


@dataclass(frozen=True)
class CreateDemoOptions(JobOptions):
    """Simulates six cells with about 130,000 buildings, Sentinel-2 composites, 30 declared
    quadrats, districts, feeder areas, a register, a cloud, a partly mapped PV layer with one
    ground plant, unmapped farm arrays, and an orthophoto of two dates, and a review that simulated
    validators have nearly finished, with its blocks and audit. The true capacity and growth are in
    truth.json.

    Nothing in it is real: use it to learn the steps, not to judge accuracy.
    """

    output: Annotated[PathLike, Option("Study", "output_directory")]
    """Receives study.json, study.gpkg, buildings.gpkg, composites and truth.json. An existing
    demo with the same seed is kept unchanged."""
    _: KW_ONLY
    seed: Annotated[int, shared.SEED] = DEMO_SEED
    review: bool = True
    """Whether to simulate a nearly finished capacity review, on imagery of two dates."""
