<?xml version="1.0" encoding="UTF-8"?>
<!-- For the profile that start-josm makes. It replaces lists: never load it into your own. -->
{% macro sources(key, urls) %}
    <maps key="{{ key }}">
{% for url in urls %}
      <map><tag key="url" value="{{ url }}"/><tag key="title" value="{{ url.split('/')[-1] }}"/><tag key="active" value="true"/></map>
{% endfor %}
    </maps>
{% endmacro %}
{% macro entries(key, values) %}
    <list key="{{ key }}">{% for value in values %}<entry value="{{ value }}"/>{% endfor %}</list>
{% endmacro %}
{% macro shortcut(action, key_code, with_shift=false) %}
{{ entries("shortcut.entry." ~ action, [action, 65535, 5000, key_code, 64 if with_shift else 0, "false", "true"]) }}
{%- endmacro %}
{% macro function_key(action, number, with_shift=false) %}
{{ shortcut(action, 111 + number, with_shift) }}
{%- endmacro %}
<config>
  <preferences operation="replace">
{% for panel in ("relationlist", "selectionlist", "conflict", "mappaint") %}
    <tag key="{{ panel }}.visible" value="false"/>
{% endfor %}
{% block settings %}{% endblock %}
  </preferences>
</config>
