"""The dialogs of the Quadrats tab."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from functools import partial

import pandas as pd
from qgis.PyQt.QtWidgets import QCheckBox, QWidget

from ...core.dates import parse_date
from ...core.enums import Siting
from ...core.errors import InputError
from ...core.progress import Progress
from ...labels.declarations import Declaration, StudyQuadrat
from ...labels.options import SuggestQuadratsOptions
from ...labels.quadrat_blocks import split_into_blocks
from ...labels.quadrats import MIN_RANDOM_QUADRATS
from ...provider.i18n import tr, translate_choices
from ...study.pipeline_status import StepStatus, plan_steps
from ...study.quadrat_mapping import declare_quadrat
from ...study.quadrat_suggestions import suggest_sites
from .. import widgets as w
from ..workspace import Workspace

_MAX_LISTED_BLOCKS = 12
_SITE_DETAILS = "seed", "stratum", "buildings_gained"
"""The columns of a suggested site that are recorded in the history."""


class DeclareDialog(w.FormDialog):
    def __init__(
        self,
        parent: QWidget,
        workspace: Workspace,
        quadrat: StudyQuadrat,
        problems: Sequence[str] = (),
    ) -> None:
        self._workspace = workspace
        self._quadrat = quadrat
        source = workspace.study.read_settings().get_imagery_source()
        first_mapper = ""
        if quadrat.declaration and quadrat.second_pass_by:
            first_mapper = quadrat.declaration.mapper
        self.mapper = w.make_line_edit(first_mapper or workspace.author_edit.text())
        self.declaration_date = w.make_line_edit(date.today().isoformat())
        imagery, imagery_date = source.name, source.capture_date
        if quadrat.stated.is_complete:  # it was mapped elsewhere
            imagery, imagery_date = quadrat.stated.imagery, quadrat.stated.imagery_date
        self.imagery = w.make_line_edit(imagery, tr("The layer that you traced on"))
        self.imagery_date = w.make_line_edit(imagery_date, "YYYY-MM-DD")
        hint = tr("Who swept it again; empty if nobody has")
        self.second_mapper = w.make_line_edit(quadrat.second_pass_by, hint)
        self.note = w.make_line_edit()
        self.complete = QCheckBox(tr("Every panel visible inside this boundary is mapped"))
        self.zero_confirmed = QCheckBox(tr("I swept all of it, and it really has no installation"))
        fields = w.make_form(
            (tr("Mapper"), self.mapper),
            (tr("Date"), self.declaration_date),
            (tr("Imagery"), self.imagery),
            (tr("Date of the imagery"), self.imagery_date),
            (tr("Second pass by"), self.second_mapper),
            (tr("Note"), self.note),
        )
        summary = tr("{0}: {1:.2f} km², {2} installations").format(
            quadrat.name, quadrat.area_km2, len(quadrat.labels)
        )
        explanation = tr(
            "Every roof here without mapped PV will teach the model what no PV looks like. "
            "Changing the boundary or the labels voids the declaration."
        )
        self._warnings = list_warnings(quadrat, problems)
        self.warning_label = w.make_label("\n".join(f"• {text}" for text in self._warnings))
        text = tr("I have looked at these points, and it is complete all the same")
        self.ignore_warnings = QCheckBox(text)
        checks = self.complete, self.zero_confirmed, self.warning_label, self.ignore_warnings
        items = w.make_label(summary, bold=True), w.make_label(explanation), fields, *checks
        title = tr("Declare Rule-1 complete")
        super().__init__(parent, title, tr("Declare"), self._declare, *items)
        self.zero_confirmed.setVisible(not quadrat.labels)
        for widget in (self.warning_label, self.ignore_warnings):
            widget.setVisible(bool(self._warnings))

    def _declare(self) -> None:
        declaration = Declaration(
            self.mapper.text().strip(),
            parse_date(self.declaration_date.text()),
            self.imagery.text().strip(),
            parse_date(self.imagery_date.text()),
            self.second_mapper.text().strip(),
            self.zero_confirmed.isChecked(),
            self.note.text().strip(),
        )
        self._quadrat.validate_declaration(declaration)
        if not self.complete.isChecked():
            raise InputError(tr("Tick the box to confirm that every visible panel is mapped."))
        if self._warnings and not self.ignore_warnings.isChecked():
            raise InputError(tr("Deal with the points above first, or tick the last box."))
        workspace = self._workspace
        if not workspace.author_edit.text().strip():
            workspace.author_edit.setText(declaration.mapper)
        workspace.apply_edit(partial(declare_quadrat, workspace.study, self._quadrat, declaration))


def list_warnings(quadrat: StudyQuadrat, problems: Sequence[str]) -> list[str]:
    """Return what speaks against declaring `quadrat`. `problems` has each finding's advice."""
    blocks = split_into_blocks(quadrat.boundary)
    warnings = [f"{count} × {advice}" for advice, count in Counter(problems).most_common()]
    stated = quadrat.stated
    if stated.is_incomplete:
        warnings.insert(0, tr("Its source gives it the status {0}.").format(stated.status))
    if len(quadrat.labels) < stated.label_count:
        warnings.insert(0, tr("Its source counts {0:,} installations.").format(stated.label_count))
    if not stated.is_complete and (unswept := sorted(blocks.keys() - quadrat.swept)):
        numbers = ", ".join(map(str, unswept[:_MAX_LISTED_BLOCKS]))
        if len(unswept) > _MAX_LISTED_BLOCKS:
            numbers += " …"
        text = tr("{0} of {1} blocks are not ticked off: {2}")
        warnings.insert(0, text.format(len(unswept), len(blocks), numbers))
    return warnings


def open_suggest_dialog(parent: QWidget, workspace: Workspace, size_km2: float) -> w.FormDialog:
    mode = w.make_enum_combo(translate_choices(Siting), Siting.PREDICTED)
    count = w.make_spin_box(MIN_RANDOM_QUADRATS, 1, 500)
    size = w.make_spin_box(size_km2, 0.05, 25, 2, " km²", 0.5)
    seed = w.make_spin_box(secrets.randbelow(10_000), 0, 999_999)
    study = workspace.study

    def submit() -> None:
        if not (buildings := study.get_input("buildings")):
            raise InputError(tr("Give the study its buildings first."))
        options = SuggestQuadratsOptions(
            buildings,
            area=study.get_input("area"),
            quadrats=study.layer("quadrats"),
            mode=mode.currentData(),
            count=int(count.value()),
            size_km2=size.value(),
            seed=int(seed.value()),
        )

        def add_sites(progress: Progress) -> pd.DataFrame:
            steps = {step.name: step.status for step in plan_steps(study)}
            scored = options
            if steps["scores"] is StepStatus.DONE:
                scores, training = study.folder / "scores", study.folder / "training"
                scored = replace(options, scores=scores, training=training)
            sites = suggest_sites(scored, progress)
            with study.database.open() as transaction:
                for site in sites.to_dict("records"):
                    details = {key: site[key] for key in _SITE_DETAILS if key in site}
                    transaction.add_quadrat(
                        site["geometry"], site["name"], site.get("probability"), **details
                    )
            return sites

        workspace.jobs.start_task(tr("Finding sites"), add_sites, show_result, show_warnings=True)

    def show_result(sites: pd.DataFrame) -> None:
        lines = [tr("{0} quadrats added.").format(len(sites))]
        if "buildings_gained" in sites:
            gains = ", ".join(f"{gain:,}" for gain in sites.buildings_gained)
            lines.append(tr("Buildings that each brings into the domain: {0}.").format(gains))
        workspace.refresh(lambda: workspace.show_message(" ".join(lines)))

    text = tr(
        "Map the random sites in the order of their numbers, the empty ones too. From ten on they "
        "measure the total; skipping the dull ones biases it."
    )
    fields = w.make_form((tr("Pick sites"), mode), (tr("How many"), count), (tr("Size"), size))
    items = w.make_label(text), fields, w.make_more_options(w.make_form((tr("Seed"), seed)))
    return w.FormDialog(parent, tr("Where next?"), tr("Add them"), submit, *items).open_modal()


def ask_text(
    parent: QWidget, title: str, question: str, text: str, callback: Callable[[str], object]
) -> w.FormDialog:
    answer = w.make_line_edit(text)

    def submit() -> None:
        if not answer.text().strip():
            raise InputError(tr("This cannot be empty."))
        callback(answer.text().strip())

    return w.FormDialog(parent, title, title, submit, w.make_label(question), answer).open_modal()
