<?xml version="1.0" encoding="UTF-8"?>
<presets xmlns="http://josm.openstreetmap.de/tagging-preset-1.0" shortdescription="EarthPV verdicts" description="One click or key gives the selected roof or block a verdict.">
  <item name="Yes" type="closedway"><key key="earthpv:verdict" value="yes"/><key key="earthpv:pv_m2" value=""/></item>
  <item name="No" type="closedway"><key key="earthpv:verdict" value="no"/><key key="earthpv:pv_m2" value=""/></item>
  <item name="Unclear" type="closedway"><key key="earthpv:verdict" value="unclear"/><key key="earthpv:pv_m2" value=""/></item>
  <item name="Bright" type="closedway"><key key="earthpv:verdict" value="bright_roof"/><key key="earthpv:pv_m2" value=""/></item>
  <item name="Whole" type="closedway"><key key="earthpv:verdict" value="yes"/><key key="earthpv:pv_m2" value="whole"/></item>
  <item name="Mapped" type="closedway"><key key="earthpv:verdict" value="mapped"/><key key="earthpv:pv_m2" value=""/></item>
  <item name="Footprint" type="closedway"><key key="earthpv:verdict" value="wrong_footprint"/><key key="earthpv:pv_m2" value=""/></item>
  <item name="Imagery" type="closedway"><key key="earthpv:verdict" value="no_imagery"/><key key="earthpv:pv_m2" value=""/></item>
  <item name="Panels" type="closedway"><key key="earthpv:panel" value="yes"/></item>
  <item name="Old" type="closedway"><key key="earthpv:panel" value="yes"/><key key="earthpv:before" value="yes"/></item>
  <item name="New" type="closedway"><key key="earthpv:panel" value="yes"/><key key="earthpv:before" value="no"/></item>
  <item name="Gone" type="closedway"><key key="earthpv:panel" value="no"/><key key="earthpv:before" value="yes"/></item>
  <item name="Flush" type="closedway"><key key="earthpv:mounting" value="flush"/></item>
  <item name="Rows" type="closedway"><key key="earthpv:mounting" value="rows"/></item>
  <item name="Gaps" type="closedway"><key key="earthpv:mounting" value="rows_with_gaps"/></item>
</presets>
