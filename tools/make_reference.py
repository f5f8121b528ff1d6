"""Writes the Processing reference from the algorithms, and so from the jobs' options."""

from benchmarks.session import start_qgis
from tools.package import ROOT

PATH = ROOT / "docs" / "processing.md"
HEADER = """# Processing reference

`make docs` generates this page from each job's options. Run an algorithm with
`qgis_process run earthpv:NAME -- PARAMETER=value`. A choice takes its name or its index.
"""


def format_default(parameter):
    from qgis.core import Qgis

    default = parameter.defaultValue()
    if values := parameter.metadata().get("values"):
        indices = default if parameter.allowMultiple() else [default]
        default = ",".join(values[index] for index in indices)
    if default is not None:
        return f"`{default}`"
    return "optional" if parameter.flags() & Qgis.ProcessingParameterFlag.Optional else "required"


def format_description(parameter):
    text = f"{parameter.description()}. {parameter.help()}"
    if values := parameter.metadata().get("values"):
        labelled = zip(values, parameter.options(), strict=True)
        choices = ", ".join(f"`{value}` ({label})" for value, label in labelled)
        return f"{text} {'Any' if parameter.allowMultiple() else 'One'} of {choices}."
    return text


def format_section(algorithm):
    algorithm.initAlgorithm()
    outputs = ", ".join(f"`{output.name()}`" for output in algorithm.outputDefinitions())
    lines = [
        f"## {algorithm.displayName()}: `{algorithm.name()}`",
        "",
        algorithm.shortHelpString().replace("\n", "\n\n"),
        "",
        "| Parameter | Default | Meaning |",
        "|---|---|---|",
        *(
            f"| `{row.name()}` | {format_default(row)} | {format_description(row)} |"
            for row in algorithm.parameterDefinitions()
        ),
        "",
        f"Outputs: {outputs}.",
        f"In Python: `from earthpv_qgis import {algorithm.JOB}`.",
        "",
    ]
    return "\n".join(lines)


def build_reference():
    from earthpv_qgis.provider.provider import ALGORITHMS

    return "\n".join([HEADER, *(format_section(algorithm_type()) for algorithm_type in ALGORITHMS)])


if __name__ == "__main__":
    start_qgis()
    PATH.write_text(build_reference(), "utf-8")
