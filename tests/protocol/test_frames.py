"""The wire format without sockets: split, cut and altered streams."""

import contextlib
import itertools
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clpool
from clpool.api.record import Record
from clpool.api.result import Result
from clpool.api.signature import Signature
from clpool.protocol import calls, frames, payloads
from clpool.protocol.frames import Kind, Layout, Limits, Parser, ProtocolError

quick = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def spec(dtype, *shape):
    return clpool.TensorSpec(shape, np.dtype(dtype))


LAYOUT = Layout("ñet", {"x": spec("f4", 3), "index": spec("i8")}, {"y": spec("f4", 1), "flag": spec("?", 5)}, "about")
LIMITS = Limits(8, 1 << 20, 1 << 21, 0)
INPUTS = [np.uint8([[1, 2, 3], [4, 5, 6], [7, 8, 9]]), np.int64([-1, 0, 1])]
OUTPUTS = {"y": np.float32([[1], [2], [3]]), "flag": np.eye(3, 5, dtype=bool)}
ASKED = LAYOUT, 3, b"\2\0\1\1", payloads.Parameters(-3, 7, 0.25, payloads.NO_CACHE, b'{"symmetry":1}')
MODEL = Signature(LAYOUT.inputs, LAYOUT.outputs)
RECORD = Record(MODEL, MODEL.region(ASKED[2], 3), OUTPUTS, False, {})
RESULT = Result(OUTPUTS)
RESULT.version = 7
BASE = 5 << 32
FRAMES = [
    frames.encode_hello(b"secret"),
    frames.encode_greeting(LIMITS, [LAYOUT]),
    payloads.encode_infer(1, payloads.encode_record(*ASKED), [x.tobytes() for x in INPUTS]),
    payloads.encode_result(1, OUTPUTS, RESULT),
    frames.encode_error(2, clpool.PoolFull("no room")),
    frames.frame(Kind.CANCEL, 2),
    frames.encode_call(1 << 63, b'{"call":"swap"}', [b"data"]),
    payloads.encode_map(4096, BASE, "name"),
    frames.frame(Kind.INFER_SHARED, BASE + 64, payloads.encode_record(*ASKED)),
    payloads.encode_done([BASE + 64, BASE], 7),
]
STREAM = b"".join(FRAMES)


def parse(*pieces):
    parser, parsed = Parser(dict.fromkeys(Kind, 1000)), []
    for piece in pieces:
        parser.feed(piece)
        parsed += iter(parser.next_frame, None)
    return parsed, parser


def decode(kind, payload):
    match kind:
        case Kind.HELLO:
            return frames.decode_hello(payload)
        case Kind.GREETING:
            return frames.decode_greeting(payload)
        case Kind.INFER:
            start = payloads.record_size(payload, {LAYOUT.id: LAYOUT})
            _, rows, header, _ = asked = decode(Kind.INFER_SHARED, payload[:start])
            return asked, payloads.split_inputs(payload, start, MODEL.region(header, rows))
        case Kind.INFER_SHARED:
            return payloads.decode_record(bytes(payload), {LAYOUT.id: LAYOUT})
        case Kind.MAP:
            return payloads.decode_map(payload)
        case Kind.DONE:
            return payloads.decode_done(payload)
        case Kind.RESULT:
            return payloads.decode_result(payload, RECORD)
        case Kind.ERROR:
            return frames.decode_error(payload)
        case Kind.CALL:
            document, data = frames.decode_call(payload)
            return calls.decode(document, calls.Call, "the CALL"), bytes(data)


def test_every_frame_decodes_to_what_was_encoded():
    decoded = (decode(kind, payload) for kind, _, payload in parse(STREAM)[0])
    hello, greeting, asked, result, error, _, call, *shared = decoded
    assert shared == [(4096, "name"), ASKED, (7, (BASE + 64, BASE))]
    assert (hello, greeting, call) == (b"secret", (LIMITS, [LAYOUT]), (calls.Call("swap"), b"data"))
    assert (greeting[1][0].id, greeting[1][0].description) == (LAYOUT.id, "about")
    assert asked == (ASKED, [x.tobytes() for x in INPUTS])
    np.testing.assert_equal((result.version, result), (7, OUTPUTS))
    assert all(array.flags.aligned and array.flags.writeable for array in result.values())
    assert (type(error), str(error)) == (clpool.PoolFull, "no room")


def test_version_1_stays_as_documented():
    assert FRAMES[0] == bytes.fromhex("0e000000 01000000 0000000000000000") + b"CLPL\1\0\0\0secret"
    assert FRAMES[2] == (
        struct.pack("<IIQ IIiIdII", 96, 3, 1, LAYOUT.id, 3, -3, 7, 0.25, 1, 14)
        + b'\2\0\1\1{"symmetry":1}'.ljust(24, b"\0")
        + bytes(range(1, 10)).ljust(16, b"\0")
        + struct.pack("<3q", -1, 0, 1)
    )
    assert (
        FRAMES[3] == struct.pack("<IIQ II2Q 3f4x", 56, 4, 1, 7, 2, 12, 15, 1, 2, 3) + b"\1\0\0\0\0\0" * 2 + b"\1\0\0\0"
    )
    assert FRAMES[4] == struct.pack("<IIQ II", 16, 5, 2, 2, 7) + b"no room\0"
    assert payloads.encode_map(4096) == struct.pack("<IIQ I", 4, 9, 0, 4096)
    assert FRAMES[7] == struct.pack("<IIQ II", 13, 9, BASE, 4096, 4) + b"name\0"
    assert FRAMES[8] == struct.pack("<IIQ", 56, 11, BASE + 64) + FRAMES[2][16:72]
    assert FRAMES[9] == struct.pack("<IIQ II2Q", 24, 12, 0, 7, 2, BASE + 64, BASE)


@quick
@given(st.lists(st.integers(0, len(STREAM))).map(sorted))
def test_where_a_stream_is_split_makes_no_difference(cuts):
    parsed, parser = parse(*(STREAM[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)))
    assert [frames.frame(*frame) for frame in parsed] == FRAMES
    assert not parser.inside_frame


@settings(quick, max_examples=30)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 1 << 20)), min_size=1, max_size=5))
def test_a_large_payload_may_be_fed_or_read_in_place(reads):
    payload = np.random.default_rng(0).bytes(3_000_001)
    rest, parser, parsed = (
        memoryview(frames.frame(Kind.CALL, 1, payload) + FRAMES[5]),
        Parser(dict.fromkeys(Kind, 1 << 22)),
        [],
    )
    for turn, (in_place, size) in enumerate(itertools.cycle(reads)):
        size += turn**3
        with parser.space() as space:
            if in_place := in_place and len(space) > 0:
                size = min(size, len(space))
                space[:size] = rest[:size]
                parser.filled(size)
        if not in_place:
            parser.feed(bytes(rest[:size]))
        parsed += iter(parser.next_frame, None)
        if not (rest := rest[size:]):
            break
    assert parsed == [(Kind.CALL, 1, payload), (Kind.CANCEL, 2, b"")]


def test_a_stream_cut_anywhere_gives_its_whole_frames_and_no_more():
    ends = np.cumsum([len(frame) for frame in FRAMES])
    for cut in range(1, len(STREAM)):
        parsed, parser = parse(*(STREAM[at : at + 1] for at in range(cut)))
        assert [frames.frame(*frame) for frame in parsed] == FRAMES[: np.count_nonzero(ends <= cut)]
        assert parser.inside_frame == (cut not in ends)


@pytest.mark.parametrize("place", [1, 2, 3, 4, 8, 9])
def test_a_payload_cut_anywhere_is_refused(place):
    ((kind, _, payload),), _ = parse(FRAMES[place])
    for cut in range(len(payload)):
        with pytest.raises(ProtocolError):
            decode(kind, payload[:cut])


@quick
@given(st.dictionaries(st.integers(0, len(STREAM) - 1), st.sampled_from([0, 1, 2, 0x7F, 0x80, 0xFF]), max_size=6))
def test_an_altered_stream_gives_frames_or_a_typed_error_in_little_memory(changes):
    altered = bytes(changes.get(at, byte) for at, byte in enumerate(STREAM))
    tracemalloc.start()
    try:
        with contextlib.suppress(ProtocolError):
            parsed, _ = parse(altered)
            assert altered.startswith(b"".join(frames.frame(*frame) for frame in parsed))
            for kind, _, payload in parsed:
                with contextlib.suppress(clpool.RequestError):
                    decode(kind, payload)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@quick
@given(st.lists(st.tuples(st.sampled_from([BASE, BASE + 64, 2 * BASE]), st.sampled_from([b"a", b"b", b""]))), st.data())
def test_taking_like_frames_together_loses_none_and_mixes_none(sent, data):
    parser, taken = Parser({Kind.INFER_SHARED: 1}), []
    parser.feed(b"".join(frames.frame(Kind.INFER_SHARED, *frame) for frame in sent))
    for kind, number, payload in iter(parser.next_frame, None):
        numbers = parser.repeats(kind, number, bytes(payload), most := data.draw(st.integers(1, 4)))
        assert len(numbers) <= most
        assert len({number >> 32 for number in numbers}) == 1
        taken += [(number, payload) for number in numbers]
    assert taken == sent


@quick
@given(st.lists(st.integers(32, len(FRAMES[2]) + len(FRAMES[5])), min_size=1).map(sorted))
def test_a_frame_that_has_begun_can_be_skipped(cuts):
    stream = FRAMES[2] + FRAMES[5]
    _, parser = parse(stream[:32])
    assert parser.begun == (Kind.INFER, 1, stream[16:32])
    parser.skip()
    parsed = []
    for start, end in zip([32, *cuts], [*cuts, None], strict=True):
        parser.feed(stream[start:end])
        parsed += iter(parser.next_frame, None)
    assert (parsed, parser.inside_frame) == ([(Kind.CANCEL, 2, b"")], False)


def test_the_rest_of_a_skipped_frame_can_be_read_in_place():
    _, parser = parse(FRAMES[2][:32])
    parser.skip()
    for count in (1, len(FRAMES[2]) - 33):
        with parser.space() as space:
            assert count <= len(space) <= len(FRAMES[2]) - 32
        parser.filled(count)
        assert parser.next_frame() is None
    assert not parser.inside_frame
    parser.feed(FRAMES[5])
    assert parser.next_frame() == (Kind.CANCEL, 2, b"")


def test_a_frame_past_its_limit_is_refused_on_its_header():
    with pytest.raises(ProtocolError, match="1,001 bytes is past the limit of 1,000"):
        parse(frames.HEADER.pack(1001, Kind.INFER, 1))
    with pytest.raises(ProtocolError, match="got 99"):
        parse(frames.HEADER.pack(0, 99, 1))


def test_a_newer_client_is_accepted_and_a_newer_greeting_is_not():
    assert frames.decode_hello(bytearray(b"CLPL\x09\0\0\0token")) == b"token"
    with pytest.raises(ProtocolError, match="version 9"):
        frames.decode_greeting(bytearray(b"\x09" + FRAMES[1][17:]))


def test_options_keep_their_types():
    options = {"symmetry": np.arange(2), "seed": np.int64(3), "key": [b"\0a", "a", np.uint64(2**64 - 1), 2**70]}
    expected = {"symmetry": [0, 1], "seed": 3, "key": [b"\0a", "a", 2**64 - 1, 2**70]}
    assert calls.decode_options(calls.encode_options(options)) == expected
