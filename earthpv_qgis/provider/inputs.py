"""Algorithms that simulate or download a study's inputs."""

from typing import Any

from ..core.progress import Progress
from ..imagery.options import BuildCompositeOptions
from ..osm.options import FetchBuildingsOptions, FetchSolarOptions
from ..simulation.options import CreateDemoOptions
from .algorithm import JobAlgorithm, Output, Results
from .countries import find_country_codes, get_world_map_path
from .values import ArgumentValues


class CreateDemo(JobAlgorithm):
    JOB, OPTIONS, GROUP = "create_demo", CreateDemoOptions, "start"
    TITLE = "Create a demo study"


class FetchSolar(JobAlgorithm):
    JOB, OPTIONS, GROUP = "fetch_solar", FetchSolarOptions, "quadrats"
    TITLE = "Fetch mapped PV"


class FetchBuildings(JobAlgorithm):
    JOB, OPTIONS, GROUP = "fetch_buildings", FetchBuildingsOptions, "start"
    TITLE = "Fetch buildings"

    def get_overrides(self, values: ArgumentValues, progress: Progress) -> dict[str, Any]:
        from ..storage.vector_layers import read_area

        area = read_area(values["AREA"])
        country = values["COUNTRY"] or find_country_codes(area, get_world_map_path())
        return {"area": area, "country": country}


class BuildComposite(JobAlgorithm):
    JOB, OPTIONS, GROUP = "build_composite", BuildCompositeOptions, "start"
    TITLE = "Build composites"
    OUTPUTS = {"DOWNLOAD_MB": Output("number", "Estimated download, MB")}

    def get_results(self, result: Any, options: Any) -> Results:
        return {"DOWNLOAD_MB": result["estimated_bytes"] / 1e6}
