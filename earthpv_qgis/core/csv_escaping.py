"""Protection against formula injection in CSV output."""

import re
from typing import Any

_FORMULA = re.compile(r"(?![-+][\d.,]+(e[-+]?\d+)?\Z)[=+\-@\t\r]", re.IGNORECASE)


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe if a spreadsheet would evaluate `value`. Signed numbers are kept."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
