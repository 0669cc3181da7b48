"""Puts the step protocol's frames back in order."""

from llmserve.protocol.messages import Frame


class FrameSorter:
    def __init__(self) -> None:
        self._next: dict[int, int] = {}
        self._early: dict[tuple[int, int], Frame] = {}

    def add(self, frame: Frame) -> list[Frame]:
        """Returns the frames that can now be delivered, oldest first."""
        series = frame.series
        self._early[series, frame.number] = frame
        number = self._next.pop(series, 0)
        due = []
        while (ready := self._early.pop((series, number), None)) is not None:
            due.append(ready)
            number += 1
        if not (due and due[-1].is_last):
            self._next[series] = number
        return due
