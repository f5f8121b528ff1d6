"""OpenStreetMap tags, the PV filter, Overpass, building downloads and JOSM."""
