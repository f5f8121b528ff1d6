"""The imagery source that a QGIS layer shows."""

import json
import re
from functools import lru_cache
from pathlib import Path

from qgis.core import (
    QgsMapLayer,
    QgsMultiBandColorRenderer,
    QgsProject,
    QgsProviderRegistry,
)

from ..core.imagery_source import ImagerySource, LicenceClass, SourceType, is_osm_only_address
from ..core.url_templates import build_map_template, normalise_tile_template, split_url
from .i18n import tr
from .sources import get_crs_override

_SOURCE_KEY = "earthpv/imagery_source"
_PATH_KEY = "earthpv/imagery_path"
_WMTS_OPTIONS = "layers", "styles", "format", "tileMatrixSet", "tileDimensions"
_SERVICE_OPTION = re.compile("crs|tilePixelRatio|username|password|authcfg|referer|http-header:.*")


def set_layer_source(layer: QgsMapLayer, source: ImagerySource, path: Path | None = None) -> None:
    """Record that `layer` shows `source`, whose local file or directory is `path`."""
    layer.setCustomProperty(_SOURCE_KEY, json.dumps(source.to_document()))
    layer.setCustomProperty(_PATH_KEY, str(path or ""))


def get_layer_source(layer: QgsMapLayer) -> ImagerySource:
    """Return the source of `layer`, or of a layer of the project that shows the same data.

    Any other layer gives a source without a licence class, except for Esri, Bing and Mapbox. The
    address has no key.
    """
    if stored := layer.customProperty(_SOURCE_KEY):
        return _parse_source(stored)
    described = describe_layer(layer)
    for other in QgsProject.instance().mapLayers().values():
        if other.customProperty(_SOURCE_KEY) and _has_same_data(described, other):
            return get_layer_source(other)
    return described.mask_credentials()


def describe_layer(layer: QgsMapLayer) -> ImagerySource:
    """Return a source that reproduces `layer`, with its credentials and an absolute path."""
    provider = layer.providerType()
    decoded = QgsProviderRegistry.instance().decodeUri(provider, layer.source())
    uri = {k: ",".join(v) if isinstance(v, list) else str(v) for k, v in decoded.items() if v}
    url = uri.get("url", "")
    options = {key: value for key, value in uri.items() if _SERVICE_OPTION.fullmatch(key)}
    if uri.get("type") == "mbtiles" or (provider == "gdal" and uri.keys() == {"path"}):
        source_type, address, options = SourceType.FILE, uri["path"], _read_raster_options(layer)
    elif provider == "gdal" and uri.get("vsiPrefix") == "/vsicurl/":
        source_type, address = SourceType.FILE, layer.source().removeprefix("/vsicurl/")
    elif provider == "wms" and uri.get("type") == "xyz":
        source_type, address = SourceType.XYZ, url
    elif provider == "wms" and "tileMatrixSet" in uri:
        source_type, address = SourceType.WMTS, url
        options |= {key: uri[key] for key in _WMTS_OPTIONS if key in uri}
    elif provider == "wms" and "layers" in uri:
        source_type, address = SourceType.WMS, build_map_template(url, uri)
    elif provider == "arcgismapserver":
        selection = {"layers": f"show:{uri['layer']}"} if "layer" in uri else {}
        source_type, address = SourceType.WMS, build_map_template(url, selection)
    else:
        source_type, address = SourceType.LAYER, url or provider
        options = {"provider": provider, "uri": layer.source()}
    # A layer that a script passes as a URL is named after it, and the URL may hold an API key.
    is_named_by_url = re.search("://|=", layer.name())
    return ImagerySource(
        tr("a tile service") if is_named_by_url else layer.name(),
        source_type,
        address,
        licence_class=LicenceClass.OSM_ONLY if is_osm_only_address(address) else None,
        attribution=layer.serverProperties().attribution(),
        allows_osm_tracing=False,
        provider_options=tuple(options.items()),
    )


@lru_cache(maxsize=32)
def _parse_source(text: str) -> ImagerySource:
    """Cached, since a coverage can be large and each view of a review reads it."""
    return ImagerySource.from_document(json.loads(text))


def _read_raster_options(layer: QgsMapLayer) -> dict[str, str]:
    """Return the CRS and the band order that the user set in QGIS."""
    options = {"crs": crs} if (crs := get_crs_override(layer)) else {}
    if isinstance(renderer := layer.renderer(), QgsMultiBandColorRenderer):
        options["bands"] = f"{renderer.redBand()},{renderer.greenBand()},{renderer.blueBand()}"
    return options


def _has_same_data(source: ImagerySource, layer: QgsMapLayer) -> bool:
    if path := layer.customProperty(_PATH_KEY):
        return source.is_local and Path(source.address).resolve().is_relative_to(path)
    return _get_service_key(source) == _get_service_key(describe_layer(layer))


def _get_service_key(source: ImagerySource) -> tuple[str, str]:
    """Return what identifies the imagery of `source`, regardless of its format and key."""
    if source.source_type is SourceType.XYZ:
        return normalise_tile_template(source.mask_credentials().address), ""
    base_url, parameters = split_url(source.address)
    parameters |= dict(source.provider_options)
    return base_url, parameters.get("layers") or parameters.get("uri", "")
