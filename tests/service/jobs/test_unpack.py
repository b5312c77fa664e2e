import stat
import zipfile

import pytest

from eaves import InvalidModelError
from service.jobs.unpack import unpack_model
from service.problems import ProblemError


def archive_of(tmp_path, members):
    with zipfile.ZipFile(path := tmp_path / "upload.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["weights.bin"], "holds 0"),
        (["a.onnx", "b.onnx"], "holds 2"),
        (["a.onnx", "../beside"], "not a path inside"),
        (["a.onnx", "x" * 300 + "/"], "cannot be unpacked"),
        (["a.onnx", "a.onnx/data"], "cannot be unpacked"),
    ],
)
def test_refusals(tmp_path, names, cause):
    with pytest.raises(InvalidModelError, match=cause):
        unpack_model(archive_of(tmp_path, dict.fromkeys(names, b"")), tmp_path / "out", 1000)
    assert not (tmp_path / "beside").exists()


def test_a_zip_that_is_cut_short(tmp_path):
    path = archive_of(tmp_path, {"a.onnx": b"x" * 100})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InvalidModelError, match="cut short"):
        unpack_model(path, tmp_path / "out", 1000)


def test_nothing_is_unpacked_past_the_limit(tmp_path):
    with pytest.raises(ProblemError, match="1,200 bytes"):
        unpack_model(archive_of(tmp_path, {"a.onnx": bytes(600), "data": bytes(600)}), tmp_path / "out", 1000)
    assert not (tmp_path / "out").exists()


def test_a_link_comes_out_as_a_plain_file(tmp_path):
    link = zipfile.ZipInfo("data")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    model = unpack_model(archive_of(tmp_path, {"a.onnx": b"", link: "../upload.zip"}), tmp_path / "out", 1000)
    assert (model.parent / "data").read_bytes() == b"../upload.zip"
