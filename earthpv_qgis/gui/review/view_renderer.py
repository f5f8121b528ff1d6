"""Asynchronous off-screen rendering of imagery, for the gallery and for prefetching."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import shapely
from qgis.core import (
    Qgis,
    QgsMapLayer,
    QgsMapRendererCache,
    QgsMapRendererParallelJob,
    QgsMapSettings,
    QgsProject,
)
from qgis.PyQt import sip
from qgis.PyQt.QtCore import QObject, QSize, QThreadPool, QTimer, pyqtSignal
from qgis.PyQt.QtGui import QColor, QImage

from ...core.arrays import Box
from ...provider.layer_sources import get_layer_source
from ...survey.shown_imagery import ShownImagery
from ..canvas import Offset, to_map_extent, to_pixels, translate_shape
from ..map_imagery import identify_rendered_imagery
from ..workspace import Workspace
from .imagery_offsets import ImageryOffsets
from .source_selector import Attempt, SourceSelector, is_blank

GAP_COLOUR = "#606060"
"""Shown where imagery is loading or missing. White would flash, and resemble a bright roof."""
_MAX_JOB_COUNT = 6
"""The number of views that are requested at a time. A browser opens as many connections."""
_MAX_PREFETCH_JOB_COUNT = 3
_MAX_PREFETCH_BYTES = 100 * 2**20
"""For the upcoming views of each client."""
_BYTES_PER_PX = 8
"""A view has the image of its layer and the composed image."""


@dataclass(frozen=True)
class View:
    geometry: shapely.Geometry
    """The roof or part of a block, in lon-lat, whose imagery is selected and identified."""
    bounds: Box
    """The lon-lat box to show. It is centred, and widened to the aspect ratio of `size`."""
    size: tuple[int, int]
    """The width and height in logical pixels."""
    baseline_id: str = ""
    """The layer of the baseline imagery, to render instead of the current imagery."""
    flip_count: int = 0
    """The index, cyclic, of the source to try first among those that cover `geometry`."""


@dataclass(frozen=True, eq=False)
class RenderedView:
    image: QImage
    """It has the canvas's device pixel ratio."""
    shown: ShownImagery
    settings: QgsMapSettings
    cache: QgsMapRendererCache
    """The image of each layer."""
    offset: Offset

    def to_pixels(self, shape: shapely.Geometry) -> shapely.Geometry:
        """Return the lon-lat `shape` in the logical pixel coordinates of `image`."""
        return to_pixels(translate_shape(shape, self.offset), self.settings)


@dataclass(frozen=True)
class _Request:
    view: View
    layer_ids: Attempt
    offset: Offset


class ViewRenderer(QObject):
    """Renders each view on the first source that is not blank there."""

    rendered = pyqtSignal()
    """Emitted when `get_view` may have a new result."""

    def __init__(self, workspace: Workspace, sources: SourceSelector) -> None:
        super().__init__()
        self._workspace = workspace
        self._sources = sources
        self.offsets = ImageryOffsets()
        self._views: dict[str, tuple[Sequence[View], Sequence[View]]] = {}
        """The visible and the upcoming views of each client."""
        self._results: dict[_Request, RenderedView] = {}
        self._jobs: dict[_Request, QgsMapRendererParallelJob] = {}
        self._timer = QTimer(self, singleShot=True, timeout=self._schedule_jobs)
        workspace.closing.connect(self._release)

    @property
    def job_count(self) -> int:
        """The number of views that are being rendered."""
        return len(self._jobs)

    def set_views(
        self, client: str, visible: Sequence[View] = (), upcoming: Sequence[View] = ()
    ) -> None:
        """Replace the views of `client`. Images and jobs that no client lists are dropped.

        `upcoming` is in order of need, and is prefetched only from sources that may be cached.
        """
        pixel_ratio = self._workspace.canvas.widget.mapSettings().devicePixelRatio()
        byte_count = 0.0
        prefetched: list[View] = []
        for view in upcoming:
            byte_count += view.size[0] * view.size[1] * pixel_ratio**2 * _BYTES_PER_PX
            if byte_count <= _MAX_PREFETCH_BYTES or not prefetched:
                prefetched.append(view)
        self._views[client] = visible, prefetched
        self._timer.start(0)

    def get_view(self, view: View) -> RenderedView | None:
        """Return the image of `view`, or None while it is loading."""
        return self._results.get(self._list_requests(view)[-1])

    def list_remaining_attempts(self, view: View) -> list[Attempt]:
        """Return the attempts at `view`, from the first that is not known to be blank."""
        return self._list_attempts(view)[len(self._list_requests(view)) - 1 :]

    def reload(self) -> None:
        """Render every view again, as after failed tiles or a change of licence class."""
        self._results.clear()
        self._cancel_jobs(list(self._jobs))
        self._timer.start(0)

    def _list_attempts(self, view: View) -> list[Attempt]:
        if view.baseline_id:
            return [(view.baseline_id,)]
        return self._sources.list_attempts(view.geometry, view.flip_count)

    def _list_requests(self, view: View) -> list[_Request]:
        """Return the attempts at `view`, up to the first that is not known to be blank."""
        requests = []
        for layer_ids in self._list_attempts(view):
            offset = self.offsets.get_offset(next(iter(layer_ids), ""), view.geometry)
            requests.append(request := _Request(replace(view, flip_count=0), layer_ids, offset))
            if not (request in self._results and is_blank(self._results[request].shown)):
                break
        return requests

    def _schedule_jobs(self) -> None:
        """Drop what is no longer listed, and start the most urgent job that has a free slot."""
        job_limits: dict[_Request, int] = {}
        for visible, _ in self._views.values():
            for view in visible:
                job_limits |= dict.fromkeys(self._list_requests(view), _MAX_JOB_COUNT)
        for _, upcoming in self._views.values():
            for request in (each for view in upcoming for each in self._list_requests(view)):
                layers = _find_layers(request.layer_ids)
                if all(get_layer_source(layer).may_cache for layer in layers):
                    job_limits.setdefault(request, _MAX_PREFETCH_JOB_COUNT)
        self._results = {key: each for key, each in self._results.items() if key in job_limits}
        self._cancel_jobs([request for request in self._jobs if request not in job_limits])
        for request, job_limit in job_limits.items():
            if len(self._jobs) < job_limit and not (
                request in self._results or request in self._jobs
            ):
                self._start_job(request)
                self._timer.start(0)
                return

    def _start_job(self, request: _Request) -> None:
        settings = QgsMapSettings(self._workspace.canvas.widget.mapSettings())
        settings.setFlag(Qgis.MapSettingsFlag.RenderPartialOutput, False)
        settings.setFlag(Qgis.MapSettingsFlag.DrawLabeling, False)
        settings.setBackgroundColor(QColor(GAP_COLOUR))
        settings.setOutputSize(QSize(*request.view.size))
        box = translate_shape(shapely.box(*request.view.bounds), request.offset).bounds
        settings.setExtent(to_map_extent(box, settings.destinationCrs()))
        settings.setLayers(_find_layers(request.layer_ids))
        self._jobs[request] = job = QgsMapRendererParallelJob(settings)
        # A running job's destructor blocks, so a job deletes itself and its cache when it is done.
        sip.transferto(job, None)
        job.setCache(cache := QgsMapRendererCache())
        cache.setParent(job)
        job.finished.connect(partial(self._store_result, request, cache))
        # The job mostly waits for the network, so it must not take a thread from the canvas.
        QThreadPool.globalInstance().releaseThread()
        job.start()

    def _remove_job(self, request: _Request) -> QgsMapRendererParallelJob:
        QThreadPool.globalInstance().reserveThread()
        job = self._jobs.pop(request)
        job.finished.disconnect()
        return job

    def _store_result(self, request: _Request, cache: QgsMapRendererCache) -> None:
        job = self._remove_job(request)
        job.deleteLater()
        cache.setParent(None)
        view, settings = request.view, QgsMapSettings(job.mapSettings())
        geometry = translate_shape(view.geometry, request.offset)
        shown = identify_rendered_imagery(
            settings, cache, geometry, view.baseline_id, bool(view.baseline_id)
        )
        image = job.renderedImage()
        self._results[request] = RenderedView(image, shown, settings, cache, request.offset)
        self._timer.start(0)
        self.rendered.emit()

    def _cancel_jobs(self, requests: list[_Request]) -> None:
        for request in requests:
            job = self._remove_job(request)
            job.finished.connect(job.deleteLater)
            job.cancelWithoutBlocking()

    def _release(self) -> None:
        self._views.clear()
        self.reload()
        self._timer.stop()


def _find_layers(layer_ids: Sequence[str]) -> list[QgsMapLayer]:
    return list(filter(None, map(QgsProject.instance().mapLayer, layer_ids)))
