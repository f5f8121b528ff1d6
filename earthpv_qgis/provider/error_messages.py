"""User-facing messages for exceptions."""

from ..core.errors import EarthPVError
from . import packages
from .i18n import tr


def describe_error(error: BaseException) -> str | None:
    """Return the cause and remedy of an expected `error`, or None for a bug in the plugin."""
    if isinstance(error, EarthPVError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        missing_packages = packages.find_missing_for_module(error.name.partition(".")[0])
        names = ", ".join(package.name for package in missing_packages)
        if len(missing_packages) > 1:
            template = tr("This needs the Python packages {0}.")
        else:
            template = tr("This needs the Python package {0}.")
        steps = packages.list_install_steps(missing_packages, packages.detect_build())
        return " ".join([template.format(names), *steps])
    if isinstance(error, OSError):
        return tr(
            "A file could not be read or written ({0}). Check that the disk has free space, that "
            "the directory is writable, and that no other program holds the file."
        ).format(error)
    return None
