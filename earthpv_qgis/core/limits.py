"""The limits on input. Within each, reading stays under 1 GB."""

MB = 2**20
MAX_JSON_BYTES = 64 * MB
MAX_TABLE_BYTES = 32 * MB
"""Applies to ratings, registers and series, and to the unpacked size of an .xlsx file."""
MAX_TABLE_ROWS = 500_000
MAX_TABLE_CELLS = 2_000_000
MAX_OSM_FILE_BYTES = 40 * MB
"""Applies to XML and Overpass JSON. An .osm.pbf file is streamed, and has no limit."""
MAX_OSM_BYTES = 96 * MB
"""Applies to an Overpass response, whose indented JSON takes less memory for its size."""
MAX_NETWORK_BYTES = 256 * MB
MAX_RASTER_BLOCK_BYTES = 256 * MB
"""The largest block that may be decompressed to read one pixel."""
MAX_XML_DEPTH = 16
"""OSM's own XML nests four deep."""

MAX_VERTICES = 5_000_000
"""Per feature. The most detailed national borders come near this."""
MAX_FOOTPRINT_VERTICES = 20_000
"""Ten times the longest way that OpenStreetMap allows."""
MAX_PERIMETER_RATIO = 200
"""An invalid polygon whose perimeter is this many times its width is too slow to repair."""
MAX_FOOTPRINT_PAIRS = 4_000_000
"""Pairs of footprints with intersecting boxes, beyond the few neighbours that each has."""
MAX_FOOTPRINT_PIXELS = 20_000_000
"""Summed over the footprints of one cell. The whole cell has about a million."""
MAX_BLOCK_CELLS = 40_000
"""The cells of an area that blocks are drawn from: 4.5 million km² at the latitude of India."""
MAX_REGION_SETS = 6
