import io
import os

import numpy as np
import pytest
from blake3 import blake3
from helpers import cli, put, read, write

from runstow.store import InputError
from runstow.store.system import progress

pytestmark = pytest.mark.filterwarnings("ignore:.*not their targets")


@pytest.mark.parametrize(
    ("data", "position", "warning"),
    [(b"", 0, "was empty"), (b"weights", 7, "at its end"), (b"weights", 2, "at byte 2")],
)
def test_a_stream_that_is_empty_or_not_rewound_is_stored_with_a_warning(
    store, data, position, warning
):
    stream = io.BytesIO(data)
    stream.seek(position)
    with pytest.warns(UserWarning, match=warning) as caught:
        store.put(stream, "r")
    assert read(store, "r") == data[position:]
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_as_an_error_that_warning_leaves_the_ref_alone(store):
    put(store, b"weights", "r")
    with pytest.raises(UserWarning):
        put(store, b"", "r")
    assert read(store, "r") == b"weights"
    store.put(write("empty", b""), "r")


def test_put_warns_of_a_pipe_that_yields_nothing():
    done = cli("put", "-", "--ref", "r", input=b"")
    assert "warning: the stream was empty, so r gets an empty file" in done.err
    assert done.out.strip() == blake3(b"").hexdigest()
    assert not cli("put", "-", "--ref", "r", input=b"x").err


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_stream_that_does_not_block_is_read_to_its_end(store, buffering):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    parts = [b"one", b"two"]

    def write_when_waited_for(size_bytes):
        if size_bytes == 0 and parts:
            os.write(writer, parts.pop(0))
            if not parts:
                os.close(writer)

    with open(reader, "rb", buffering) as stream, progress.listening(write_when_waited_for):
        store.put(stream, "r")
    assert read(store, "r") == b"onetwo"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data",
    [
        b"",
        b".",  # which is also a path
        bytearray(b"weights"),
        memoryview(b"weights")[::2],
        np.arange(600_000, dtype="f4").reshape(3, -1).data,
        np.arange(6, dtype=">i2").reshape(2, 3).T.data,
        np.arange(6, dtype="f2").data,
        np.zeros((0, 3)).data,
    ],
    ids=lambda data: type(data).__name__,
)
def test_put_takes_bytes_as_content(store, data):
    assert store.put(data, "a/w.bin") == blake3(bytes(data)).hexdigest()
    path = store.resolve("a/w.bin")
    assert (path.name, path.read_bytes()) == ("w.bin", bytes(data))


@pytest.mark.parametrize("source", [7, None, [1], io.StringIO("x")])
def test_put_says_what_it_takes(store, source):
    with pytest.raises(InputError, match="a path, bytes, or a binary stream"):
        store.put(source)
