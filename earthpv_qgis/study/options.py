"""The options of the jobs that operate on a whole study."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from ..core.enums import VersionOrder
from ..core.job_options import JobOptions, Option, PathLike

if TYPE_CHECKING:
    from .study import Study


@dataclass(frozen=True)
class ImportQuadratsOptions(JobOptions):
    """Merges all of a teammate's work into a study, reviews included: from their study, a zip of
    it, or a synced directory's conflicted copy. Also adds quadrats from a file of boundaries, and
    the work of the earthpv scripts: their validation file, list of calibration areas, directory of
    boundaries, or tiles, which become a random-cell review.

    A declaration holds only while its boundary and labels are unchanged. Importing twice adds
    nothing. The dock's Team tab resolves conflicts, and undoes any import.
    """

    source: PathLike
    """A study or a zip of one, a file of boundaries, or files of the earthpv scripts."""
    study: Annotated[Study | PathLike, Option("Study", "output_directory", name="OUTPUT")]
    """The study to add to. It is created if it does not exist."""
    _: KW_ONLY
    declared_by: Annotated[str, Option("Declared complete by")] = ""
    """The person who declares Rule-1 the quadrats that have labels but no declaration, unless
    their source gives them another status."""
    same_visit: Annotated[bool, Option("Its reviews are of this study's survey", advanced=True)] = (
        False
    )
    """Pool the reviews of an unrelated study with this study's own. Otherwise they are kept as
    another visit. A copy or a share of this study never needs it."""
    file_version: Annotated[VersionOrder | str, Option("Version of the file", advanced=True)] = (
        VersionOrder.AUTO
    )
    """Whether a file is newer or older than its sender's earlier one, or separate from it. By
    default the one saved later stands, and the job stops to ask if the evidence conflicts."""


@dataclass(frozen=True)
class RunStudyOptions(JobOptions):
    """A step is out of date if the content of its inputs has changed since it last ran. New
    verdicts alone renew only the estimate, once the study has a model."""

    folder: Study | PathLike
    """The study."""
    _: KW_ONLY
    retrain: bool = False
    """Also train and score again, if verdicts have changed since the model was trained."""


@dataclass(frozen=True)
class RevisitStudyOptions(JobOptions):
    """From its first rating on, the new review alone gives the total, and the growth since."""

    study: Study | PathLike
    """A study with a rated capacity sample. It is run first if it is out of date."""
