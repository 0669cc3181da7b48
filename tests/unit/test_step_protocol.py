from itertools import pairwise

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from llmserve.backends.frames import FrameSorter
from llmserve.protocol.delta import Delta
from llmserve.protocol.messages import Abort, Frame
from llmserve.protocol.tasks import Generate
from llmserve.worker import wire
from llmserve.worker.steps import StepMultiplexer
from llmserve.worker.wire import Kind


class Rig:
    """Wraps a multiplexer, with the test acting as both its engine and its relay."""

    def __init__(self):
        self.emits, self.sent, self._deferred = {}, [], []
        self.steps = StepMultiplexer(
            self, lambda *sent: self.sent.append(sent), self._deferred.append
        )

    def start(self, task, emit):
        self.emits[task.prompt[0]] = emit
        return lambda: self.emits.pop(task.prompt[0])

    def generate(self, number, channel="a"):
        task = Generate([number], 9)
        self.steps.generate(number, channel, number, [task])

    def end_step(self):
        while self._deferred:
            self._deferred.pop(0)()

    def frames(self):
        return [msgspec.msgpack.decode(payload, type=Frame) for *_, payload in self.sent if payload]


def test_a_step_is_one_response_per_frontend():
    rig = Rig()
    for number, channel in enumerate("aaab"):
        rig.generate(number, channel)
    for emit in rig.emits.values():
        emit(Delta([7]))
    rig.end_step()
    assert [(kind, handle) for kind, handle, _ in rig.sent] == [(Kind.REPLY, 0), (Kind.REPLY, 3)]
    assert [[number for number, _ in frame.deltas] for frame in rig.frames()] == [[0, 1, 2], [3]]


def test_a_batchs_request_ends_with_its_last_generation():
    rig = Rig()
    rig.steps.generate(7, "a", 1, [Generate([number], 9) for number in (1, 2, 3)])
    rig.emits[1](Delta([7], "stop"))
    rig.steps.abort(Abort("a", [2]))
    rig.end_step()
    rig.emits[3](Delta([7], "length"))
    rig.end_step()
    assert [sent[:2] for sent in rig.sent] == [(Kind.REPLY, 7), (Kind.LAST_REPLY, 7)]
    finishes = [(number, delta.finish) for frame in rig.frames() for number, delta in frame.deltas]
    assert finishes == [(1, "stop"), (2, "cancelled"), (3, "length")]


def test_an_abort_for_another_engine_is_handed_back():
    rig = Rig()
    rig.generate(1)
    assert rig.steps.abort(Abort("a", [1, 2])) == [2]
    assert rig.steps.abort(Abort("b", [1])) == [1]


def test_a_frontend_that_leaves_takes_only_its_own_generations():
    rig = Rig()
    for number, channel in enumerate("aab"):
        rig.generate(number, channel)
    rig.steps.client_left(0)
    assert list(rig.emits) == [2]


ACTIONS = st.tuples(
    st.sampled_from(["start", "token", "finish", "abort", "step", "heartbeat"]), st.integers(0, 3)
)


@given(st.lists(ACTIONS, max_size=40), st.randoms())
def test_every_delta_arrives_in_order_and_every_request_is_closed_once(actions, random):
    rig, expected = Rig(), {}
    for tick, (action, slot) in enumerate([*actions, *[("abort", 0)] * 40, ("step", 0)]):
        live = list(rig.emits)
        number = live[slot % len(live)] if live else None
        if action == "start":
            rig.generate(tick)
            expected[tick] = []
        elif action == "step":
            rig.end_step()
        elif action == "heartbeat":
            rig.steps.send_heartbeat()
        elif live and action == "abort":
            rig.steps.abort(Abort("a", [number]))
            expected[number].append(Delta([], "cancelled"))
        elif live:
            expected[number].append(delta := Delta([tick], "stop" if action == "finish" else None))
            (rig.emits.pop(number) if delta.is_last else rig.emits[number])(delta)

    closed = []
    for kind, handle, _ in rig.sent:
        assert handle not in closed
        closed += [handle] * (kind in (Kind.LAST_REPLY, Kind.CLOSE))
    assert sorted(closed) == sorted(expected)

    frames, sorter, received = rig.frames(), FrameSorter(), {}
    random.shuffle(frames)
    for frame in frames:
        for due in sorter.add(frame):
            for number, delta in due.deltas:
                received.setdefault(number, []).append(delta)
    assert received == expected
    assert not any(vars(sorter).values())


@given(
    st.lists(st.tuples(st.sampled_from(Kind), st.integers(0, 2**64 - 1), st.binary()), max_size=5),
    st.sets(st.integers(0, 100)),
)
def test_messages_survive_however_the_socket_cuts_them(messages, cuts):
    data = b"".join(wire.pack(*message) for message in messages)
    unpacker = wire.Unpacker()
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert [message for piece in pieces for message in unpacker.feed(piece)] == messages
