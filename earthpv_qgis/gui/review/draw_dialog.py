"""The dialog that draws a review. Its defaults are those for a newcomer."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qgis.PyQt.QtWidgets import QWidget

from ...core.enums import (
    BLOCK_COUNT,
    BLOCK_SIZE_M,
    FOOTPRINT_REVIEW_ROOFS,
    REVIEW_CELLS,
    REVIEW_ROOFS,
    Design,
)
from ...core.errors import InputError
from ...core.imagery_source import ImagerySource
from ...core.progress import SILENT, Progress
from ...provider import packages
from ...provider.aerial_layer import AerialLayer
from ...provider.i18n import tr, translate_choices
from ...study.pipeline_status import StepStatus, plan_steps
from ...study.reviews import list_capacity_reviews, list_open_reviews
from ...study.study import Study
from ...survey.combined_sample import CombinedSample
from ...survey.options import BLOCK_SIZE_RANGE_M, DrawReviewOptions
from ...survey.settings import ReviewDocument
from ...survey.training_labels import MIN_OUTLINED_ROOFS, select_outlined_roofs
from .. import widgets as w
from ..imagery_layers import create_imagery_layer, prepare_sources

_AS_NEEDED = -1
"""The block count that leaves the choice to the draw, which adds blocks if the area grew."""
_TRAINING_WAVE_ROOFS = 300
"""The size of a first wave that is to train the aerial model."""
_AERIAL_FEATURES = packages.Feature.IMAGERY, packages.Feature.LEARNING


@dataclass(frozen=True)
class DrawContext:
    """What the defaults depend on."""

    has_model: bool
    has_sample: bool
    has_blocks: bool
    study_directory: Path
    aerial_sources: list[ImagerySource]
    """The imagery on which the review's traces can train the aerial model, best first."""

    @classmethod
    def from_study(cls, study: Study) -> DrawContext:
        steps, reviews = plan_steps(study), list_capacity_reviews(study)
        can_score = steps[3].is_due or steps[3].status is StepStatus.DONE
        return cls(
            has_model=steps[1].status is StepStatus.DONE and can_score,
            has_sample=any(review.design is Design.CAPACITY for review in reviews),
            has_blocks=any(len(review.blocks) for review in reviews),
            study_directory=study.folder,
            aerial_sources=_list_aerial_sources(study),
        )


def _list_aerial_sources(study: Study) -> list[ImagerySource]:
    sources = [source for source in study.read_settings().imagery_sources if source.may_analyse]
    reviews = [review for review in list_open_reviews(study) if review.design is Design.CAPACITY]
    if not (sources and reviews) or reviews[-1].is_work_package:
        return []
    roofs = select_outlined_roofs(CombinedSample.from_reviews(reviews[-1:]))
    outlines = roofs.geometry[roofs.panels != ""].to_numpy()

    def count_outlines(source: ImagerySource) -> int:
        coverage = source.coverage
        return len(outlines) if coverage is None else int(coverage.intersects(outlines).sum())

    sources = [source for source in sources if count_outlines(source) >= MIN_OUTLINED_ROOFS]
    return prepare_sources(sorted(sources, key=count_outlines, reverse=True), study.folder, SILENT)


class DrawDialog(w.FormDialog):
    """Calls `draw` with the design, the count, the seed and keywords of `draw_study_review`."""

    def __init__(
        self, parent: QWidget, context: DrawContext, draw: Callable[..., None], only_blocks: bool
    ) -> None:
        self._context = context
        self._draw = draw
        designs = translate_choices(Design)
        if not context.has_model:
            del designs[Design.CELLS]
        self.design = w.make_enum_combo(designs, Design.CAPACITY)
        self.count = w.make_spin_box(0, 0, 20_000)
        self.block_count = w.make_spin_box(0, 0, 20_000)
        self.block_size_m = w.make_spin_box(BLOCK_SIZE_M, *BLOCK_SIZE_RANGE_M, suffix=" m", step=25)
        self.seed = w.make_spin_box(secrets.randbelow(10_000), 0, 999_999)
        self._missing_packages = [
            package for package in packages.find_missing() if package.feature in _AERIAL_FEATURES
        ]
        self.aerial_source = w.make_combo({})
        for source in [] if self._missing_packages else context.aerial_sources:
            self.aerial_source.addItem(tr("Look for panels on {0}").format(source.name), source)
        self.aerial_source.addItem(tr("Not used"), None)
        if context.has_model:  # Sentinel-2 scores give a similar gain, at no further wait
            self.aerial_source.setCurrentIndex(self.aerial_source.count() - 1)
        self.explanation = w.make_label()
        self._form = w.make_form(
            (tr("Design"), self.design),
            (tr("Roofs"), self.count),
            (tr("Aerial model"), self.aerial_source),
            (tr("Blocks"), self.block_count),
        )
        rare = w.make_form((tr("Side of a block"), self.block_size_m), (tr("Seed"), self.seed))
        items = self._form, self.explanation, w.make_more_options(rare), None
        super().__init__(parent, tr("Draw a review"), tr("Draw"), self._submit_draw, *items)
        self.design.currentIndexChanged.connect(lambda _: self._show_defaults())
        self.aerial_source.currentIndexChanged.connect(lambda _: self._show_explanation())
        self.count.valueChanged.connect(lambda _: self._show_explanation())
        self._show_defaults()
        if only_blocks:
            self.count.setValue(0)
            self.block_count.setValue(BLOCK_COUNT)

    def _show_defaults(self) -> None:
        context = self._context
        design = Design(self.design.currentData())
        is_small = context.has_model or context.has_sample
        count, block_count = {
            Design.CAPACITY: (
                REVIEW_ROOFS if is_small else FOOTPRINT_REVIEW_ROOFS,
                _AS_NEEDED if context.has_blocks else BLOCK_COUNT,
            ),
            Design.CELLS: (REVIEW_CELLS, 0),
            Design.BLOCKS: (0, BLOCK_COUNT),
        }[design]
        self.count.setValue(count)
        is_optional = block_count == _AS_NEEDED
        self.block_count.setMinimum(_AS_NEEDED if is_optional else 0)
        self.block_count.setSpecialValueText(tr("Only if the area grew") if is_optional else "")
        self.block_count.setValue(block_count)
        self._form.labelForField(self.count).setText(
            tr("Cells") if design is Design.CELLS else tr("Roofs")
        )
        self.count.setEnabled(design is not Design.BLOCKS)
        for field in (self.block_count, self.block_size_m):
            field.setEnabled(design is not Design.CELLS)
        self._show_explanation()

    @property
    def _offers_aerial_model(self) -> bool:
        draws_roofs = Design(self.design.currentData()) is Design.CAPACITY and self.count.value()
        return bool(draws_roofs and self._context.aerial_sources)

    def _get_aerial_source(self) -> ImagerySource | None:
        return self.aerial_source.currentData() if self._offers_aerial_model else None

    def _show_explanation(self) -> None:
        for widget in (self.aerial_source, self._form.labelForField(self.aerial_source)):
            widget.setVisible(self._offers_aerial_model)
        self.aerial_source.setEnabled(not self._missing_packages)
        design = Design(self.design.currentData())
        lines = _describe_design(design, self._context, bool(self._get_aerial_source()))
        if self._offers_aerial_model and self._missing_packages:
            text = tr(
                "The aerial model would save you more than half of these roofs. It needs the "
                "learning extra: {0}."
            ).format(", ".join(package.name for package in self._missing_packages))
            steps = packages.list_install_steps(self._missing_packages, packages.detect_build())
            lines.append(" ".join([text, *steps]))
        is_first_wave = not (self._context.has_sample or self._context.has_model)
        if is_first_wave and design is Design.CAPACITY and not self._missing_packages:
            text = tr(
                "On imagery that may be analysed, draw {0} roofs now and draw again once they are "
                "rated: their traces train an aerial model, with which fewer roofs suffice."
            )
            lines.append(text.format(_TRAINING_WAVE_ROOFS))
        self.explanation.setText("\n\n".join(lines))
        # A dialog does not grow with a wrapped label, whose height is at least its last minimum.
        self.explanation.setMinimumHeight(0)
        self.explanation.setMinimumHeight(self.explanation.heightForWidth(self.minimumWidth() - 24))

    def _submit_draw(self) -> None:
        design = Design(self.design.currentData())
        count, block_count = int(self.count.value()), int(self.block_count.value())
        if not (count or block_count > 0):
            raise InputError(tr("There is nothing to draw. Give a number above 0."))
        if design is Design.CAPACITY and not (count or self._context.has_sample):
            raise InputError(tr("Give a number of roofs, or choose the block sample."))
        aerial_options = {}
        if source := self._get_aerial_source():
            layer = AerialLayer(create_imagery_layer(source, self._context.study_directory))
            aerial_options["draw_wave"] = partial(_draw_aerial_wave, layer)
        self._draw(
            design.value,
            block_count if design is Design.BLOCKS else count,
            int(self.seed.value()),
            block_count=None if block_count == _AS_NEEDED else block_count,
            block_size_m=self.block_size_m.value() if block_count > 0 else None,
            **aerial_options,
        )


def _draw_aerial_wave(
    layer: AerialLayer, options: DrawReviewOptions, progress: Progress
) -> ReviewDocument:
    from ...cross_checks.aerial.wave_draw import draw_aerial_wave  # imports PyTorch

    return draw_aerial_wave(replace(options, orthophoto=layer.open_imagery()), progress)


def _describe_design(design: Design, context: DrawContext, is_aerial: bool) -> list[str]:
    if design is Design.BLOCKS:
        return [
            tr(
                "You trace every panel in small squares of ground, so wrong or missing footprints "
                "do no harm. It takes longer than roofs, and suits mapping in OpenStreetMap and "
                "bought imagery."
            )
        ]
    if is_aerial:
        lines = [
            tr(
                "The panels traced so far teach a model where to look, so that fewer roofs give "
                "the same precision. The draw takes 5 to 30 minutes, and the first downloads 47 "
                "MB. Reviewers never see its guesses, and wrong ones do not bias the figure."
            )
        ]
    elif context.has_model:
        lines = [tr("The roofs are drawn with the newest model, which is trained first if due.")]
    else:
        lines = [
            tr(
                "The roofs are drawn from the footprints alone. The first 30 give a rough figure, "
                "and you can stop at any point. With Sentinel-2 they also train a model."
            )
        ]
    if design is Design.CELLS:
        return lines
    if context.has_sample and not context.has_blocks:
        lines.append(
            tr(
                "The study's review has no blocks, so its figure leaves out new buildings and "
                "panels in fields. To add only the blocks, set the roofs to 0."
            )
        )
    elif not context.has_sample:
        lines.append(
            tr(
                "The blocks follow the roofs. They find what the footprints miss, such as new "
                "buildings and panels in fields, and make the figure the area's total."
            )
        )
    if context.has_sample:
        lines.append(tr("This adds a wave to the study's review. For a later year use Revisit."))
    return lines
