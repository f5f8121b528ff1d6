"""The dock's jobs in QGIS's task manager."""

import gc
import subprocess
import sys
import threading
import time

import pyproj
import pytest
from qgis.core import QgsApplication, QgsTask
from qgis.PyQt.QtCore import QTimer

from earthpv_qgis.core.errors import InputError
from earthpv_qgis.gui.jobs import JobRunner
from tests.helpers import make_import_blocker


def get_task_manager():
    """Return the manager. A fixture would keep its Python tasks alive, which QGIS does not."""
    return QgsApplication.taskManager()


@pytest.fixture
def jobs(qgis_app, qtbot):
    jobs = JobRunner()
    yield jobs
    jobs.shut_down()
    qtbot.waitUntil(lambda: not get_task_manager().countActiveTasks())
    qtbot.waitUntil(lambda: get_task_manager().threadPool().activeThreadCount() == 0)


@pytest.fixture
def saturated_pool(jobs, qtbot):
    """Other tasks occupy every thread, including the one that a job adds."""
    pool = get_task_manager().threadPool()
    release = threading.Event()
    count = pool.maxThreadCount()
    others = [QgsTask.fromFunction("Busy", lambda task: release.wait(30)) for _ in range(count)]
    for task in others:
        get_task_manager().addTask(task)
    qtbot.waitUntil(lambda: all(task.status() == QgsTask.TaskStatus.Running for task in others))
    pool.reserveThread()
    yield
    release.set()
    pool.releaseThread()
    qtbot.waitUntil(lambda: not get_task_manager().countActiveTasks())


def test_the_dock_loads_without_its_packages():
    script = make_import_blocker("pandas pyarrow pyogrio pyproj shapely")
    subprocess.run([sys.executable, "-c", f"{script}import earthpv_qgis.gui.dock"], check=True)


def run_until_cancelled(progress):
    while not threading.Event().wait(0.005):
        progress.report(0.4)


def test_a_job_shows_its_progress_and_is_cancelled_in_the_task_manager(jobs, qtbot):
    delivered = []
    jobs.start_task("Scoring", run_until_cancelled, delivered.append, delivered.append)
    gc.collect()
    (task,) = get_task_manager().activeTasks()
    assert task.description() == "EarthPV: Scoring" and task.canCancel()
    assert task.flags() & QgsTask.Flag.Silent
    qtbot.waitUntil(lambda: task.progress() == 40)
    task.cancel()
    qtbot.waitUntil(lambda: not jobs.running)
    assert not delivered


def test_the_docks_cancel_ends_the_task(jobs, qtbot):
    job = jobs.start_task("Scoring", run_until_cancelled, pytest.fail)
    with qtbot.waitSignal(get_task_manager().activeTasks()[0].taskTerminated):
        job.cancel()


def test_a_job_cancelled_before_it_starts_leaves_the_dock_free(jobs, qtbot):
    for _ in range(30):
        jobs.start_task("Scoring", run_until_cancelled, pytest.fail)
        get_task_manager().cancelAll()
    qtbot.waitUntil(lambda: not jobs.running)


def test_results_and_errors_arrive_on_the_main_thread(jobs, qtbot):
    results = []

    def record(result):
        results.append((str(result), threading.current_thread() is threading.main_thread()))

    def raise_error(progress):
        raise InputError("No.")

    jobs.start_task("One", lambda progress: 1, record)
    jobs.start_task("Two", raise_error, pytest.fail, record)
    qtbot.waitUntil(lambda: not jobs.running)
    assert sorted(results) == [("1", True), ("No.", True)]


def test_nothing_waits_for_other_tasks(jobs, saturated_pool, qtbot):
    results = []
    jobs.start_task("Opening", lambda progress: "long", results.append)
    jobs.submit_edit(lambda: "edit", results.append)
    jobs.submit_lookup("key", lambda: "lookup", results.append)
    qtbot.waitUntil(lambda: len(results) == 3)


def test_a_job_whose_task_has_no_thread_is_cancelled_too(jobs, saturated_pool, qtbot):
    job = jobs.start_task("Scoring", run_until_cancelled, pytest.fail, pytest.fail)
    qtbot.waitUntil(lambda: job.fraction == 0.4)
    (task,) = [task for task in get_task_manager().activeTasks() if "Scoring" in task.description()]
    assert task.status() == QgsTask.TaskStatus.Queued
    task.cancel()
    qtbot.waitUntil(lambda: not jobs.running)


def test_other_tasks_do_not_wait_for_jobs(jobs, qtbot):
    for _ in range(get_task_manager().threadPool().maxThreadCount()):
        jobs.start_task("Scoring", run_until_cancelled, pytest.fail)
    other = QgsTask.fromFunction("Other", lambda task: True)
    with qtbot.waitSignal(other.taskCompleted):
        get_task_manager().addTask(other)


def test_pyproj_survives_one_task_after_another(jobs, qtbot):
    names = []
    for zone in range(1, 9):
        jobs.start_task(
            "CRS", lambda progress, zone=zone: pyproj.CRS(32600 + zone).name, names.append
        )
        qtbot.waitUntil(lambda: not jobs.running)
    assert names == [f"WGS 84 / UTM zone {zone}N" for zone in range(1, 9)]


def test_edits_keep_their_order_through_cancel_and_unloading(jobs):
    stored = []
    for number in range(50):
        jobs.submit_edit(lambda number=number: stored.append(number), pytest.fail)
    get_task_manager().cancelAll()
    jobs.shut_down()
    assert stored == list(range(50))


@pytest.mark.parametrize("kind", ["start_task", "submit_lookup"])
def test_no_work_outlives_unloading(jobs, kind):
    """QGIS crashes if it exits while a worker thread is running."""
    started, ended = threading.Event(), threading.Event()

    def work(*progress):
        started.set()
        time.sleep(0.2)
        ended.set()

    getattr(jobs, kind)("Reading", work, pytest.fail)
    assert started.wait(30)
    jobs.cancel_all()
    jobs.shut_down()
    assert ended.is_set()


def test_only_the_newest_queued_lookup_runs(jobs, qtbot):
    results = []
    for number in range(5):
        jobs.submit_lookup("cursor", lambda number=number: number, results.append)
    qtbot.waitUntil(lambda: not jobs.running)
    assert results == [0, 4]


def test_a_lookup_after_the_shutdown_is_ignored(jobs):
    jobs.shut_down()
    jobs.submit_lookup("preview", pytest.fail, pytest.fail)
    assert not jobs.running


def test_steps_run_in_order_between_events_and_count_as_jobs(jobs, qtbot):
    events = []
    jobs.stepping_changed.connect(events.append)

    def run_first_step():
        events.append("first")
        QTimer.singleShot(0, lambda: events.append("event"))
        jobs.enqueue_steps(lambda: events.append("third"))

    jobs.enqueue_steps(run_first_step, lambda: events.append("second"))
    qtbot.waitUntil(lambda: not jobs.running)
    assert events == [True, "first", True, "event", "second", "third", False]


def test_cancelled_steps_never_run(jobs, qtbot):
    events = []
    jobs.enqueue_steps(jobs.cancel_all, lambda: events.append("cancelled"))
    qtbot.wait(30)
    assert not events and not jobs.running
