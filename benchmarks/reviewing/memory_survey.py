"""What the in-memory surveys of both versions share."""

import numpy as np
import pandas as pd


def repeat_first_row(template, row_count):
    """Return `row_count` copies of the first row of `template`, for its columns' defaults."""
    return template.iloc[np.zeros(row_count, int)].reset_index(drop=True)


class MemorySurvey:
    """Has the methods of `PublicSurvey`. `roofs` and `ratings` are tables of a stored review.

    A subclass supplies `draw_wave`, `update_consensus`, `select_due` and `estimate_area`.
    """

    def __init__(self, roofs, ratings):
        self.roof_template, self.rating_template = roofs, ratings

    def draw_roofs(self, roof_count, seed):
        roofs, self.sampling_frame = self.draw_wave(roof_count, seed)
        roofs = roofs.reset_index(drop=True).assign(wave=0, rank=np.arange(len(roofs)) + 1)
        self.roofs = repeat_first_row(self.roof_template, len(roofs)).assign(**roofs)
        self.ratings = self.rating_template[:0]
        return self.roofs

    def list_due_ids(self, stage):
        if stage == "first look":
            self.due = self.roofs[["building_id"]].assign(look=1)
        else:
            self.due = self.select_due(stage)
        return self.due.building_id.to_numpy()

    def store_ratings(self, reviewer, **answers):
        ratings = repeat_first_row(self.rating_template, len(self.due)).assign(
            **self.due.reset_index(drop=True), reviewer=reviewer, **answers
        )
        self.ratings = pd.concat([self.ratings, ratings], ignore_index=True)
        self.update_consensus()
