"""The `create_demo` job."""

from pathlib import Path
from typing import cast

from ..core.errors import InputError
from ..core.jobs import job
from ..core.progress import Progress
from ..simulation.demo import Truth, write_demo
from ..simulation.options import CreateDemoOptions
from ..storage.atomic_write import recover_directory
from ..study.study import TRUTH_FILE, TRUTH_FORMAT, Study


@job(CreateDemoOptions)
def create_demo(options: CreateDemoOptions, progress: Progress) -> Truth:
    """Write a simulated study whose true capacity and growth are known.

    Returns: What the study's `truth.json` holds.
    """
    if options.seed < 0:
        raise InputError(f"The seed is {options.seed}. Give a whole number from 0 up.")
    directory = Path(options.output)
    recover_directory(directory)
    if not Study.exists(directory):
        return write_demo(directory, options.seed, options.review, progress)
    if Study.open(directory).read_settings().simulated_seed != options.seed:
        raise InputError(f"{directory} already holds another study. Choose an empty directory.")
    progress.say("This demo is already there, and is kept as it is.")
    return cast(Truth, TRUTH_FORMAT.read(directory / TRUTH_FILE))
