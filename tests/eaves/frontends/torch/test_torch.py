import sys
import zipfile

import numpy as np
import pytest

import eaves
from tests.eaves.models import normal


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("torch")


def test_an_archive_is_read_and_checked_against_pytorch(torch, tmp_path):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.GELU())

        def forward(self, x, flip, *, extra):
            y = self.layers(x) + extra["shift"]
            return {"y": -y if flip else y, "nothing": None, "best": y.argmax(1)}

    torch.manual_seed(0)
    network, x, shift = Network().eval(), torch.tensor(normal(3, 2, 6)), torch.tensor(normal(4))
    dynamic = {"x": {0: torch.export.Dim("batch")}, "flip": None, "extra": {"shift": None}}
    exported = torch.export.export(network, (x, True), {"extra": {"shift": shift}}, dynamic_shapes=dynamic)
    torch.export.save(exported, path := tmp_path / "model.pt2")
    result = eaves.optimize(path, input_shapes={"x": ("batch", 2, 6)})
    verification = result.report.verification
    assert (verification.status, "PyTorch" in verification.reference) == ("passed", True)
    y, best = result.compile()({"x": x.numpy(), "extra_shift": shift.numpy()}).values()
    expected = network(x, True, extra={"shift": shift})
    np.testing.assert_allclose(y, expected["y"].detach(), 1e-4, 1e-5)
    assert best.tolist() == expected["best"].tolist()


def test_a_program_that_changes_its_buffers_is_refused(torch):
    exported = torch.export.export(torch.nn.BatchNorm1d(2), (torch.ones(3, 2),))
    with pytest.raises(eaves.UnsupportedModelError, match=r"running_mean.*eval\(\)"):
        eaves.optimize(exported)


@pytest.fixture
def archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "renamed.onnx", "w") as file:
        file.writestr("model/archive_format", "pt2")
    return tmp_path / "renamed.onnx"


def test_a_stranger_s_archive_is_refused_by_content_and_by_name(archive, tmp_path):
    (named := tmp_path / "model.PT2").write_bytes(b"anything")
    for model in (archive, archive.read_bytes(), named):
        with pytest.raises(eaves.UnsupportedModelError, match=r"pickles.*Send ONNX instead"):
            eaves.optimize(model, trust=False)


def test_without_pytorch_the_extra_is_named(archive, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(eaves.UnsupportedModelError, match=r"pip install .*\[torch\]"):
        eaves.optimize(archive)
