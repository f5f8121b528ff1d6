"""The extent in which a roof is shown."""

from ..core.arrays import Box
from ..geometry.geodesy import get_degree_lengths_m


def expand_bounds(bounds: Box, min_width_m: float, min_height_m: float) -> Box:
    """Return the lon-lat `bounds`, enlarged about their centre to at least the given size."""
    west, south, east, north = bounds
    east_m, north_m = get_degree_lengths_m((south + north) / 2)
    dx = max(min_width_m / east_m - (east - west), 0) / 2
    dy = max(min_height_m / north_m - (north - south), 0) / 2
    return west - dx, south - dy, east + dx, north + dy
