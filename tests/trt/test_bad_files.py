"""Files that are not programs, and ones whose checksum matches a header that makes no sense."""

import functools
import gzip
import io
import operator
import os
import struct
import zlib

import msgspec
import pytest
import torch

from tests.trt.test_format import BUILT_WITH, SAMPLE, arguments
from tokenjet import trt
from tokenjet.trt import storage

PREAMBLE = struct.Struct("<12sIQQ")
LAYERS = "plan.steps.0.definition.layers"
LEAF = '{"type": null, "context": null, "children_spec": []}'


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(storage.trt, "__version__", BUILT_WITH)
    return tmp_path / "bad.trt"


def write_edited(path, place, value):
    """The sample with one entry of its header replaced, and its sizes and checksum made to fit."""
    sample = SAMPLE.read_bytes()
    magic, version, header_bytes, _ = PREAMBLE.unpack_from(sample)
    body = sample[PREAMBLE.size : -4]
    header = msgspec.msgpack.decode(body[:header_bytes])
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
    parent = functools.reduce(operator.getitem, parents, header)
    parent[last] = value(parent[last]) if callable(value) else value
    encoded = msgspec.msgpack.encode(header)
    body = encoded + body[header_bytes:]
    data = PREAMBLE.pack(magic, version, len(encoded), PREAMBLE.size + len(body) + 4) + body
    path.write_bytes(data + struct.pack("<I", zlib.crc32(data)))


def test_what_arrives_in_place_of_a_program_is_named(path):
    checkpoint = io.BytesIO()
    torch.save({}, checkpoint)
    for data, message in (
        (b"", "it is empty. Copy it again"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress(SAMPLE.read_bytes()), "gzip. Unpack"),
        (checkpoint.getvalue(), "zip archive.*compile the model"),
        (SAMPLE.read_bytes().replace(b"\n", b"\r\n"), "should have 9,525. Copy it again"),
    ):
        path.write_bytes(data)
        with pytest.raises(trt.TensorRTError, match=message):
            trt.load(path)


def test_a_path_that_is_no_file_is_refused_without_opening_it(path):
    os.mkfifo(path)
    for each, message in (path, "not a regular"), (path.parent, "not a regular"), ("a\0", "NUL"):
        with pytest.raises(trt.TensorRTError, match=f"Cannot read .*{message}"):
            trt.load(each)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("blocks.0.1", "int32", "bytes of tensors"),
        ("blocks.0.2", [2**40], "bytes of tensors"),
        ("blocks.0.2", [-1, -1], ">= 0"),
        ("blocks.5.1", "quint8", "cannot hold a quint8"),
        ("blocks.5.1", "int8", "engine/0 is not stored as bytes"),
        ("blocks", lambda old: [*old, [["x"], "bool", [0, 2**62, 2**62]]], "cannot hold a bool"),
        ("blocks.1.0", ["engine/0/4"], "two tensors named"),
        ("blocks.11.0", [], "'b_wide', which is missing"),
        ("plan.signature.inputs.0.dtype", "Float32", "'Float32' is not a data type"),
        ("plan.signature.inputs.0.strides", [1, 6], "unknown field `strides`"),
        ("plan.signature.inputs.0.shape", None, "'cache' has the type float32 and the shape None"),
        ("plan.signature.inputs.0.shape.0", "6", "size '6', which is missing"),
        ("plan.signature.ranges.s38", [5, 2], "from 5 to 2"),
        ("plan.signature.guards.1", ["<", "s38"], "not a formula"),
        ("plan.steps.0.inputs.0", "cache ", "engine/0 reads 'cache '"),
        ("plan.steps.0.output_dtypes", ["bool"], "both 1 and 2 outputs"),
        (f"{LAYERS}.2.1.0", 99, "reads the tensor 99"),
        (f"{LAYERS}.2.3", [], "lacks an output"),
        ("plan.steps.1.args.1.graph.2", [{"value": "x"}], "a loop returns 'x'"),
        ("plan.steps.2.output", "index_put", "'index_put' is defined twice"),
        ("plan.steps.4.inputs", [], "must list 'index_put'"),
        ("plan.steps.8.kwargs.dtype", {"enum": "float33"}, "float33.* is not an argument"),
        ("plan.steps.8.kwargs.dtype", -1, "the number -1 as its dtype"),
        ("plan.writes", {"cache": "index_put"}, "new value of 'b_calls'"),
        ("plan.outputs", lambda old: old[1:], "4 results, and containers for 5"),
        ("plan.outputs.4", msgspec.Raw(b"\x91" * 100_000 + b"\0"), "recursion"),
        ("in_spec", "", "Expecting value"),
        ("in_spec", "[1, {}]", "malformed"),
        ("in_spec", f"[1, {LEAF}]", "positional and named"),
        ("out_spec", lambda old: old.replace("rest", "image"), "2 entries has the keys"),
    ],
)
def test_a_header_that_contradicts_itself_is_refused(path, place, value, cause):
    write_edited(path, place, value)
    with pytest.raises(trt.TensorRTError, match=f"bad.trt is damaged.*{cause}.*Compile it again"):
        trt.load(path)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (f"{LAYERS}.1.5.reshape_dims", [7], "SHUFFLE layer made for aten.index_put"),
        ("plan.steps.7.args.1", "one", r"aten.select.int \(select\) failed"),
    ],
)
def test_a_setting_that_fails_only_in_a_run_names_its_op(path, place, value, cause):
    write_edited(path, place, value)
    with pytest.raises(trt.TensorRTError, match=f"(?s){cause}.*compile it again"):
        trt.load(path).evaluate(*arguments(2, 0))
