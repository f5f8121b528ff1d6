"""Runs inside QGIS: a keyboard and a mouse that send real events and count the operators."""

import time
from collections import Counter

from qgis.PyQt.QtCore import QEvent, QPoint, QPointF, Qt
from qgis.PyQt.QtGui import QMouseEvent, QWheelEvent
from qgis.PyQt.QtTest import QTest
from qgis.PyQt.QtWidgets import QApplication

from benchmarks.reviewing.model import OPERATOR_S
from tools.driving import process_events

IDLE_S = 0.15
TIMEOUT_S = 60
NO_BUTTON, NO_MODIFIER = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier


class InputDevices:
    """`counts` has the operators by stage, activity and operator; its waits are in seconds.

    The modelled time before an input really elapses, since the plugin may prefetch during it. It is
    cut short only once QGIS and the tile server have been idle for IDLE_S.
    """

    def __init__(self, busy_path):
        self.busy_path, self.counts = busy_path, Counter()
        self.stage = self.activity = self.device = ""
        self.unspent_s, self.is_idle = 0, False

    def count_operator(self, operator, count=1, elapses=True):
        self.counts[f"{self.stage}/{self.activity}/{operator}"] += count
        if elapses:
            self.unspent_s += count * OPERATOR_S[operator]

    def spend_modelled_time(self):
        deadline = time.perf_counter() + self.unspent_s
        idle_since = time.perf_counter()
        while not self.is_idle and time.perf_counter() < deadline:
            cpu_s = time.process_time()
            process_events(25)
            if self.busy_path.exists() or time.process_time() - cpu_s > 0.004:
                idle_since = time.perf_counter()
            self.is_idle = time.perf_counter() - idle_since > IDLE_S
        self.unspent_s = 0

    def prepare_input(self, device, **counts):
        self.count_operator("hand", device != self.device)
        self.device = device
        for operator, count in counts.items():
            self.count_operator(operator, count)
        self.spend_modelled_time()
        self.input_time = time.perf_counter()

    def wait_for_view(self, is_loading):
        """Count and return the time from the last input until `is_loading()` is false."""
        process_events(3)  # the map starts to render from a timer of 1 ms
        while is_loading():
            if time.perf_counter() - self.input_time > TIMEOUT_S:
                raise TimeoutError(f"A view of {self.stage} was not drawn within {TIMEOUT_S} s.")
            process_events(3)
        self.count_operator("wait", wait_s := time.perf_counter() - self.input_time, elapses=False)
        self.is_idle = False
        return wait_s

    def press_key(self, key):
        self.prepare_input("keyboard", key=1)
        QTest.keyClick(QApplication.focusWidget(), key)
        self.is_idle = False  # a key may start a prefetch

    def click_at(self, widget, position, button=Qt.MouseButton.LeftButton, is_pointed_at=False):
        self.prepare_input("mouse", point=not is_pointed_at, click=1)
        send_move(widget, position)
        QTest.mouseClick(widget, button, pos=position)

    def drag_between(self, widget, start, end, button=Qt.MouseButton.LeftButton):
        self.prepare_input("mouse", point=2, click=1)
        send_move(widget, start)
        QTest.mousePress(widget, button, pos=start)
        for position in (start + end) / 2, end:
            send_move(widget, position, button)
        QTest.mouseRelease(widget, button, pos=end)

    def turn_wheel(self, widget, position, notch_count):
        self.prepare_input("mouse", point=1, click=notch_count)
        positions = QPointF(position), QPointF(widget.mapToGlobal(position))
        state = NO_BUTTON, NO_MODIFIER, Qt.ScrollPhase.NoScrollPhase, False
        for _ in range(notch_count):
            QApplication.sendEvent(
                widget, QWheelEvent(*positions, QPoint(), QPoint(0, 120), *state)
            )


def send_move(widget, position, buttons=NO_BUTTON):
    event = QMouseEvent(QEvent.Type.MouseMove, QPointF(position), NO_BUTTON, buttons, NO_MODIFIER)
    QApplication.sendEvent(widget, event)
