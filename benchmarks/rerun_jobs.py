"""The worker of `benchmarks.rerun`. It runs on today's tree or on that of the baseline commit."""

import json
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

import earthpv_qgis as earthpv

QUIET = earthpv.Progress()
PAGE_SIZE, PAGE_COUNT = 12, 3
PAGES_FILE, REVIEW_DATABASE = "pages.json", "study/review-1/review.gpkg"
STORED_STUDY = Path(__file__).parents[1] / "tests" / "data" / "study-format-2.zip"
"""The tiny size: a small study that the baseline commit stored."""


def prepare_study(directory, size):
    """On the baseline tree, write `directory`/study, withhold pages of its verdicts, and run it.

    `size` has the demo's box, buildings per cell and quadrat count; None selects STORED_STUDY.
    """
    study = Path(directory, "study")
    if size:
        vars(import_module("earthpv_qgis.workflows.demo")).update(size)
        earthpv.create_demo(study, progress=QUIET)
    else:
        shutil.unpack_archive(STORED_STUDY, directory)
    Path(directory, PAGES_FILE).write_text(json.dumps(withhold_pages(directory)), "utf-8")
    earthpv.run_study(study, progress=QUIET)


def withhold_pages(directory):
    """Delete the ratings of the last rated roofs, and return their rows for PAGE_COUNT pages."""
    pages = []
    with closing(sqlite3.connect(Path(directory, REVIEW_DATABASE))) as db, db:
        db.row_factory = sqlite3.Row
        query = (
            "SELECT building_id FROM roofs WHERE building_id IN (SELECT building_id FROM verdicts) "
            "ORDER BY rank DESC LIMIT ?"
        )
        ids = db.execute(query, [PAGE_COUNT * PAGE_SIZE]).fetchall()[::-1]
        for start in range(0, len(ids), PAGE_SIZE):
            page = ids[start : start + PAGE_SIZE]
            query = "SELECT * FROM verdicts WHERE building_id = ?"
            pages.append([dict(row) for key in page for row in db.execute(query, key)])
            db.executemany("DELETE FROM verdicts WHERE building_id = ?", page)
    return pages


def restore_page(directory, page_index):
    rows = json.loads(Path(directory, PAGES_FILE).read_text("utf-8"))[page_index]
    names = [name for name in rows[0] if name != "fid"]
    query = f"INSERT INTO verdicts ({', '.join(names)}) VALUES (:{', :'.join(names)})"
    with closing(sqlite3.connect(Path(directory, REVIEW_DATABASE))) as db, db:
        db.executemany(query, rows)


def time_call(function, *arguments, **options):
    """Return the wall and CPU seconds of the call."""
    start = time.perf_counter(), time.process_time()
    function(*arguments, **options)
    return time.perf_counter() - start[0], time.process_time() - start[1]


def time_run(directory, page_index=None):
    """Restore the page `page_index`, if given, and return the wall and CPU seconds of a run."""
    if page_index is not None:
        restore_page(directory, page_index)
    return time_call(earthpv.run_study, Path(directory, "study"), progress=QUIET)


def time_reruns(directory, has_live_estimate):
    """Time a run of a prepared study, and then a run and a live estimate after one page each."""
    times = {"first run": time_run(directory), "run after new verdicts": time_run(directory, 0)}
    if has_live_estimate:
        from earthpv_qgis.study.live_estimate import compute_live_estimate

        restore_page(directory, 1)
        study = earthpv.Study.open(Path(directory, "study"))
        times["live estimate"] = time_call(compute_live_estimate, study, 0.05, QUIET)
    return times


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[arguments.pop("job")](**arguments)))
