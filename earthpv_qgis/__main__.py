"""The `earthpv` command, also run as `python -m earthpv_qgis`: the pipeline without QGIS."""

import argparse
import sys
from pathlib import Path

from . import __version__
from .core.console import show_progress_bar
from .core.enums import DEMO_SEED
from .core.errors import EarthPVError
from .core.progress import Progress

_STDOUT_PROGRESS = Progress(say=print, warn=lambda message: print("Note:", message))
_EXIT_INTERRUPTED = 130
"""The exit code that shells report for a command stopped by Ctrl+C."""


def main(arguments: list[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    try:
        if options.command == "demo":
            _run_demo(options.folder, options.seed, with_cross_checks=options.opinions)
        else:
            _run_study(options.folder, retrain=options.retrain)
    except (EarthPVError, OSError) as error:
        print("Error:", error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. Run it again to go on.", file=sys.stderr)
        return _EXIT_INTERRUPTED
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("earthpv", description="EarthPV without QGIS.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="simulate a study, then train, score and estimate")
    demo.add_argument("folder", type=Path, nargs="?", default=Path("earthpv-demo"))
    demo.add_argument("--seed", type=int, default=DEMO_SEED, help="the seed of the simulation")
    demo.add_argument(
        "--opinions",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="then run the second opinions on change and land cover, which take about a minute",
    )
    run = commands.add_parser("run", help="run the steps of a study that are out of date")
    run.add_argument("folder", type=Path, help="the study's directory")
    run.add_argument("--retrain", action="store_true", help="train on the newest verdicts too")
    return parser


def _run_demo(directory: Path, seed: int, with_cross_checks: bool) -> None:
    from .study.study import Study
    from .workflows.demo import create_demo

    with show_progress_bar("Simulating", _STDOUT_PROGRESS) as progress:
        truth = create_demo(directory, seed=seed, progress=progress)
    _run_study(directory, truth["mwp"])
    if with_cross_checks:
        from .cross_checks.demo import run_demo_checks

        print("\nSecond opinions, which leave that figure as it is:", flush=True)
        with show_progress_bar("Second opinions", Progress()) as progress:
            messages = run_demo_checks(Study.open(directory), progress)
        print(*messages, sep="\n")


def _run_study(directory: Path, true_mwp: float | None = None, retrain: bool = False) -> None:
    from .estimation.reports import messages
    from .study.study import Study
    from .workflows.study.run import run_study

    study = Study.open(directory)
    with show_progress_bar("Running", _STDOUT_PROGRESS) as progress:
        summary = run_study(study, retrain=retrain, progress=progress)
    print(f"\nEstimate  {messages.format_title(summary)}")
    print(f"          {messages.describe_interval(summary)}")
    if true_mwp is not None:
        print(f"Truth     {true_mwp:,.1f} MWp (simulated)")
    print(f"Report    {study.folder / 'capacity' / 'report.html'}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
