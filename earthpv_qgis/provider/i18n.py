"""Translation of user interface text."""

from qgis.PyQt.QtCore import QCoreApplication

from ..core.enums import CHOICE_LABELS, Choice


def tr(text: str) -> str:
    return QCoreApplication.translate("@default", text)


def translate_choices(choice_type: type[Choice]) -> dict[Choice, str]:
    """Return the translated label of each selectable member of `choice_type`."""
    return {choice_type(value): tr(label) for value, label in CHOICE_LABELS[choice_type].items()}
