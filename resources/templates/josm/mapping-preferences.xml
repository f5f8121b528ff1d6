{% extends "josm/preferences.xml" %}
{% block settings %}
{% set presets = ["tagging_EarthPV/Rooftop PV", "tagging_EarthPV/Ground PV"] %}
    <!-- The boundaries keep their colours while another layer is edited. -->
    <tag key="draw.data.inactive_color" value="false"/>
    <!-- Each list replaces JOSM's own, which is therefore named again. -->
{{ sources("mappaint.style.entries", ["resource://styles/standard/elemstyles.mapcss", "./quadrat.mapcss"]) }}
{{ sources("taggingpreset.entries", ["resource://data/defaultpresets.xml", "./rooftop-pv.xml"]) }}
{{ sources("validator.org.openstreetmap.josm.data.validation.tests.MapCSSTagChecker.entries", rules) }}
{{ entries("toolbar", ["open", "save", "undo", "|"] + (["dialogs/download_in_view", "upload", "|"] if for_osm else []) + presets) }}
{% if for_osm %}
{{ function_key("file:downloadosminview", 5) }}
{% endif %}
{{ function_key("toolbar:" ~ presets[0], 6) }}
{{ function_key("toolbar:" ~ presets[1], 7) }}
{% endblock %}
