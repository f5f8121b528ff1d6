<?xml version="1.0" encoding="UTF-8"?>
<presets xmlns="http://josm.openstreetmap.de/tagging-preset-1.0" shortdescription="EarthPV solar panels" description="One click tags a traced group of solar panels.">
  <group name="EarthPV">
    <item name="Rooftop PV" type="closedway,multipolygon">
      <key key="power" value="generator"/>
      <key key="generator:source" value="solar"/>
      <key key="generator:method" value="photovoltaic"/>
      <key key="generator:output:electricity" value="yes"/>
      <key key="location" value="roof"/>
    </item>
    <item name="Ground PV" type="closedway,multipolygon">
      <key key="power" value="generator"/>
      <key key="generator:source" value="solar"/>
      <key key="generator:method" value="photovoltaic"/>
      <key key="generator:output:electricity" value="yes"/>
    </item>
  </group>
</presets>
