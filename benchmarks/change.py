"""The change paper's experiments, on real backgrounds with implanted PV."""

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from benchmarks import real
from benchmarks.command_line import parse_options
from earthpv_qgis.core.enums import CHANGE_STEPS
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.cross_checks.change.training import evaluate_scene, fit_and_cross_validate
from earthpv_qgis.cross_checks.change.unsupervised import ImagePair, compute_change_metrics

SEEDS, SIDE = (10, 11, 12), 48


def measure_unsupervised(panels, seed_count):
    first, regridded = real.load_chicago_pair()
    for name, base in (("the same grid", first), ("another resampling", regridded)):
        metrics = []
        for seed in range(seed_count):
            rng, after = np.random.default_rng(seed), base.copy()
            truth = real.insert_patches(after, panels, 60, rng)
            after = after * 1.15 + 0.02 + rng.normal(0, 0.003, after.shape).astype("f4")
            after[:, :40] = np.nan
            pair = ImagePair.from_images(first, after)
            metrics.append(compute_change_metrics(pair.changed[pair.valid], truth[pair.valid]))
        print(f"40 m patches, {name}:", pd.DataFrame(metrics).mean().round(4).to_dict())


def load_backgrounds(site_count):
    """Return seven scenes of Chicago and then Austria's, of about 2,300 pixels each."""
    city, sites = np.array(real.load_chicago_pair()), real.load_austrian_pairs(site_count)
    corners = [(40 + 60 * n, 60 + 90 * (n % 2)) for n in range(7)]
    scenes = [city[..., top : top + SIDE, left : left + SIDE] for top, left in corners]
    for first in range(0, site_count or 28, 4):
        crops = [site[..., :32, :32] for site in sites[first : first + 4]]
        pads = [((0, 0), (0, 0), (0, 34 - c.shape[2]), (0, 2)) for c in crops]
        scenes.append(
            np.concatenate(
                [np.pad(c, p, constant_values=np.nan) for c, p in zip(crops, pads, strict=True)], 3
            )
        )
    return scenes


def implant_changes(scene, panels, rng):
    """Implant ten labelled arrays and five unlabelled other changes in `scene`."""
    before, after = scene.copy()
    real.insert_patches(after, before[:, ~np.isnan(before[0])].T, 5, rng, (2, 4))
    truth = real.insert_patches(after, panels, 10, rng, (2, 4), 0.5)
    return ImagePair.from_images(before, after), truth.astype(float)


def main():
    is_tiny = parse_options(__doc__).tiny
    real.require_data("austria", "chicago")
    panels, scenes, rows = real.load_panel_spectra(), load_backgrounds(4 if is_tiny else None), []
    measure_unsupervised(panels, 1 if is_tiny else 5)
    sets = {
        "Chicago": (0, 1, 2),
        "Austria": (7, 8, 9),
        "diverse 1": (0, 2, 8),
        "diverse 2": (1, 7, 9),
    }
    sets, steps = ({"Chicago": (0, 1)}, 2) if is_tiny else (sets, CHANGE_STEPS)
    for seed in SEEDS[: 1 if is_tiny else None]:
        rng = np.random.default_rng(seed)
        # Test scenes get the panels of other sites than training scenes do.
        examples = [
            implant_changes(scene, panels[int(n % 7 > 2) :: 2], rng)
            for n, scene in enumerate(scenes)
        ]
        for name, members in sets.items():
            pairs, labels = zip(*(examples[n] for n in members), strict=True)
            network, _, threshold = fit_and_cross_validate(pairs, labels, steps, seed, SILENT)
            for n in (n for n in range(len(scenes)) if n % 7 > 2):
                region = "Chicago" if n < 7 else "Austria"
                rows.append(
                    {
                        "trained": name,
                        "seed": seed,
                        "tested": region,
                        "cut": threshold,
                        **evaluate_scene(network, *examples[n], SILENT),
                    }
                )
    table = pd.DataFrame(rows)
    table["fell_back"] = table.confidence < table.cut
    table["with_fallback"] = table.kappa.mask(table.fell_back, table.unsupervised_kappa)
    columns = [
        "sensitivity",
        "specificity",
        "kappa",
        "unsupervised_kappa",
        "with_fallback",
        "fell_back",
        "confidence",
    ]
    print(table.groupby(["trained", "tested"])[columns].mean().round(3).to_string())
    by_seed = table.groupby(["trained", "seed"])[
        ["kappa", "unsupervised_kappa", "with_fallback", "fell_back"]
    ].mean()
    print(by_seed.groupby("trained").agg(["mean", "std"]).round(3).to_string())
    low = table[table.fell_back]
    print(
        f"Fell back in {len(low)} of {len(table)} tests; better in",
        (low.unsupervised_kappa > low.kappa).sum(),
    )
    ranks = table.groupby(["trained", "seed"]).apply(
        lambda part: spearmanr(part.confidence, part.kappa)[0]
    )
    print("Rank correlation of confidence and kappa:\n", ranks.unstack().round(2).to_string())


if __name__ == "__main__":
    main()
