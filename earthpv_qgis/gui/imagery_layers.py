"""QGIS layers for imagery sources, and the credentials that stay in the user's profile."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qgis.core import (
    QgsApplication,
    QgsCoordinateReferenceSystem,
    QgsDataSourceUri,
    QgsHttpHeaders,
    QgsMultiBandColorRenderer,
    QgsRasterLayer,
    QgsRasterTransparency,
    QgsSettings,
)

from ..core.errors import InputError, ServiceError
from ..core.imagery_source import (
    DEFAULT_MAX_ZOOM,
    ImagerySource,
    SourceType,
    is_keyless_bing_address,
)
from ..core.progress import SILENT, Progress
from ..core.url_templates import (
    WEB_MERCATOR,
    build_service_url,
    get_arcgis_service_url,
    normalise_tile_template,
    split_url,
)
from ..geometry.hashing import hash_strings
from ..provider.i18n import tr
from ..provider.layer_sources import set_layer_source
from ..provider.network_cache import NO_STORE_HEADER
from ..provider.raster_files import build_mosaic, open_dataset
from ..provider.simulated_raster import create_simulated_layer
from ..simulation.landscape_files import BUILDINGS_FILE
from ..storage.http import HttpClient, HttpStatusError

_TIMEOUT_S = 20
_HEADER_PREFIX = "http-header:"


def store_credentials(source: ImagerySource) -> None:
    """Keep in the user's profile what a study masks of `source`."""
    if (masked := source.mask_credentials()) != source:
        options = dict(source.provider_options)
        document = {"address": source.address, "options": options, "api_keys": source.api_keys}
        QgsSettings().setValue(_get_credentials_key(masked), json.dumps(document))


def restore_credentials(source: ImagerySource) -> ImagerySource:
    """Return `source` with this user's key and password, if the profile has them."""
    if not source.needs_credentials:
        return source
    if stored := QgsSettings().value(_get_credentials_key(source), "", str):
        document = json.loads(stored)
        api_keys = tuple(document.get("api_keys", ()))
        return replace(
            source,
            address=document["address"],
            provider_options=tuple(document["options"].items()),
            api_keys=api_keys,
            # Another study may have stored a key, without marking it, for the same masked address.
            is_address_verified=source.is_address_verified
            and (bool(api_keys) or document["address"] == source.address),
        )
    # Releases up to 0.3.0 stored only the URL, under this key.
    key = f"earthpv/tiles/{hash_strings([source.address])}"
    return replace(source, address=QgsSettings().value(key, source.address, str))


def _get_credentials_key(source: ImagerySource) -> str:
    """Include the name, since different addresses can be equal once they are masked."""
    return f"earthpv/imagery/{hash_strings([source.name, source.address])}"


def get_raster_path(source: ImagerySource, study_directory: Path) -> str:
    """Return the path of a FILE, DIRECTORY or SIMULATED `source`."""
    if not source.is_local:
        return f"/vsicurl/{source.address}"
    if not (path := (study_directory / source.address).resolve()).exists():
        text = tr(
            "The imagery {0} is not at {1}. Imagery files are not part of a study or a share: "
            "copy them there, or choose their location under Imagery… > Edit…."
        )
        raise InputError(text.format(source.name, path))
    return str(path)


def prepare_source(source: ImagerySource, study_directory: Path, progress: Progress) -> None:
    """Do the slow part of `create_imagery_layer` in advance, on a worker thread."""
    source = _require_access(source)
    if source.source_type is SourceType.DIRECTORY:
        _build_mosaic(get_raster_path(source, study_directory), progress)
    elif source.source_type is SourceType.FILE:
        open_dataset(get_raster_path(source, study_directory))
    elif source.source_type in (SourceType.WMS, SourceType.WMTS):
        # QGIS would wait on the main thread for an unreachable server. Any status shows it is up.
        with suppress(HttpStatusError):
            client = HttpClient(progress, retries=0, timeout_s=_TIMEOUT_S)
            query = {"SERVICE": source.source_type.name, "REQUEST": "GetCapabilities"}
            url = build_service_url(source.address, query)
            client.fetch(get_arcgis_service_url(url) or url, lambda response: None)


def prepare_sources(
    sources: Iterable[ImagerySource], study_directory: Path, progress: Progress
) -> list[ImagerySource]:
    """Return those of `sources` that are available, and warn of the others."""
    available = []
    for source in sources:
        try:
            prepare_source(source, study_directory, progress)
            available.append(source)
        except (InputError, ServiceError) as error:
            progress.warn(str(error))
    return available


def create_imagery_layer(source: ImagerySource, study_directory: Path) -> QgsRasterLayer:
    """Return a valid layer of `source`.

    Call it on the main thread: a CRS that QGIS first reads on a worker is unusable after that
    thread ends.
    """
    source = _require_access(source)
    path = None
    if source.source_type in (SourceType.FILE, SourceType.DIRECTORY):
        path = get_raster_path(source, study_directory)
        layer = _create_file_layer(source, path)
    elif source.source_type is SourceType.SIMULATED:
        path = get_raster_path(source, study_directory)
        buildings = str(Path(source.address).with_name(BUILDINGS_FILE))
        get_raster_path(replace(source, address=buildings), study_directory)  # raises if missing
        layer = create_simulated_layer(source, path)
    else:
        layer = _create_service_layer(source)
    if not layer.isValid():  # the provider's error would repeat the URL with its key
        text = tr("{0} cannot be opened. Check its address, your key, and the network.")
        raise ServiceError(text.format(source.name))
    layer.serverProperties().setAttribution(source.attribution)
    set_layer_source(layer, source, Path(path) if path and source.is_local else None)
    return layer


def _require_access(source: ImagerySource) -> ImagerySource:
    """Return `source` with its credentials; raise InputError if it may not be requested."""
    source = restore_credentials(source)
    if source.needs_credentials:
        text = tr("{0} needs a key or login of your own. Enter it under Imagery… > Edit….")
        raise InputError(text.format(source.name))
    if not source.address or is_keyless_bing_address(source.address):
        text = tr("QGIS cannot show {0}. Choose it in JOSM or iD, which have their own key.")
        raise InputError(text.format(source.name))
    return source


def _build_mosaic(directory: str, progress: Progress) -> str:
    cache_directory = Path(QgsApplication.qgisSettingsDirPath(), "earthpv", "mosaics")
    return str(build_mosaic(Path(directory), cache_directory, progress))


def _create_file_layer(source: ImagerySource, path: str) -> QgsRasterLayer:
    has_unmarked_gaps = path.lower().endswith(".vrt")
    if source.source_type is SourceType.DIRECTORY:
        path = _build_mosaic(path, SILENT)
    layer = _open_layer(path, source.name, "gdal")
    options = dict(source.provider_options)
    if "crs" in options:
        layer.setCrs(QgsCoordinateReferenceSystem(options["crs"]))
    if not isinstance(renderer := layer.renderer(), QgsMultiBandColorRenderer):
        return layer
    if "bands" in options:
        red, green, blue = map(int, options["bands"].split(","))
        renderer.setRedBand(red)
        renderer.setGreenBand(green)
        renderer.setBlueBand(blue)
        layer.setDefaultContrastEnhancement()
    provider = layer.dataProvider()
    if has_unmarked_gaps and renderer.alphaBand() < 1 and not provider.sourceHasNoDataValue(1):
        # The gaps of such a VRT read as black, which would hide the sources below it.
        transparency = QgsRasterTransparency()
        transparency.initializeTransparentPixelList(0, 0, 0)
        layer.renderer().setRasterTransparency(transparency)
    return layer


def _create_service_layer(source: ImagerySource) -> QgsRasterLayer:
    options, provider = dict(source.provider_options), "wms"
    if source.source_type is SourceType.LAYER:
        return _open_layer(options["uri"], source.name, options["provider"])
    parameters = split_url(source.address)[1]
    if source.source_type is SourceType.XYZ:
        options |= {"type": "xyz", "url": normalise_tile_template(source.address)}
        options |= {"zmin": "0", "zmax": str(source.max_zoom or DEFAULT_MAX_ZOOM)}
    elif source.source_type is SourceType.WMTS:
        options = {"styles": "", **options, "url": source.address}
    elif service_url := get_arcgis_service_url(source.address):
        provider = "arcgismapserver"
        options |= {"url": service_url, "layer": parameters.get("layers", "").removeprefix("show:")}
        if "token" in parameters:
            options[f"{_HEADER_PREFIX}X-Esri-Authorization"] = f"Bearer {parameters['token']}"
    else:
        options = {"crs": WEB_MERCATOR, **options, "url": build_service_url(source.address, {})}
        options |= {key: parameters.get(key, "") for key in ("layers", "styles")}
        # The URL in the capabilities often lacks the key, or names an internal host.
        options |= {"format": parameters.get("format", "image/jpeg"), "IgnoreGetMapUrl": "1"}
    uri = _build_uri(options, {} if source.may_cache else NO_STORE_HEADER)
    text = uri.encodedUri().data().decode() if provider == "wms" else uri.uri(False)
    return _open_layer(text, source.name, provider)


def _build_uri(options: Mapping[str, str], headers: Mapping[str, str]) -> QgsDataSourceUri:
    uri, headers = QgsDataSourceUri(), dict(headers)
    layers = options.get("layers", "").split(",")
    for key, value in options.items():
        if key.startswith(_HEADER_PREFIX) or key == "referer":
            headers[key.removeprefix(_HEADER_PREFIX)] = value
        elif key in ("layers", "styles"):  # the provider requires one style for each layer
            for item in [*value.split(","), *[""] * len(layers)][: len(layers)]:
                uri.setParam(key, item)
        else:
            uri.setParam(key, value)
    uri.setHttpHeaders(QgsHttpHeaders(headers))
    return uri


def _open_layer(uri: str, name: str, provider: str) -> QgsRasterLayer:
    options = QgsRasterLayer.LayerOptions()
    options.skipCrsValidation = True  # it would open a dialog
    return QgsRasterLayer(uri, name, provider, options)
