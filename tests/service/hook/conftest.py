import json
import os
import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import eaves
from eaves.frontends.onnx_runtime import Session
from service.cli.main import app

CONFIG = '[[models]]\npath = "models/*.onnx"\ntarget = "onnx"\noutput = "optimized/{stem}.onnx"\n'
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
scaled (float[1, 4] x) => (float[1, WIDTH] y) {
    turned = Transpose(x)
    back = Transpose(turned)
    y = MatMul(back, w)
}
"""


class Repo:
    """A real repository. Each model multiplies by one number, so an output shows which content it came from."""

    def __init__(self, root):
        self.root = root

    def __truediv__(self, name):
        return self.root / name

    def git(self, *words, code=0):
        done = subprocess.run(["git", *map(str, words)], cwd=self.root, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-m", "Change", "--no-verify", "--allow-empty")

    def clone(self, *words):
        copy = Repo(self.root.with_name(f"{self.root.name} clone"))
        self.git("clone", *words, self.root.as_uri(), copy.root)
        return copy

    def status(self):
        return sorted(self.git("status", "--porcelain", "--untracked-files", "--no-renames").splitlines())

    def write(self, name, content):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def configure(self, *lines):
        self.write("eaves.toml", CONFIG + "\n".join(lines))

    def model(self, factor, name="models/a.onnx", width=80, data=None):
        model = onnx.parser.parse_model(GRAPH.replace("WIDTH", str(width)))
        weight = np.arange(1, 4 * width + 1, dtype=np.float32).reshape(4, width) * factor
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        if data:
            self.write(Path(name).parent / data, weight.tobytes())
            onnx.external_data_helper.set_external_data(model.graph.initializer[0], data)
            model.graph.initializer[0].ClearField("raw_data")
        self.write(name, onnx.printer.to_text(model) if name.endswith("txt") else model.SerializeToString())

    def factor(self, name="optimized/a.onnx", at=None):
        """`at` is a commit, or "" for the index."""
        command = ["git", "cat-file", "--filters", f"{at}:{name}"]
        content = (self / name).read_bytes() if at is None else subprocess.check_output(command, cwd=self.root)
        return Session(content)({"x": np.eye(1, 4, dtype=np.float32)})["y"][0, 0]

    def lock(self):
        return json.loads((self / "eaves.lock").read_bytes())["models"]

    def files(self):
        paths = (path for path in self.root.rglob("*") if path.is_file() and ".git" not in path.parts)
        return {path.relative_to(self.root).as_posix(): path.read_bytes() for path in paths}

    def hook(self, *words, code=0, inside="."):
        with chdir(self / inside):
            result = CliRunner().invoke(app, ["hook", *map(str, words)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """The configuration and one model, not yet staged."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "GITHUB_", "CI_"))]:
        monkeypatch.delenv(name)
    settings = tmp_path / "gitconfig"
    settings.write_text("[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(eaves.__file__).parent.parent))
    repo = Repo(tmp_path / "my répo")
    repo.configure()
    repo.model(1)
    repo.git("init")
    return repo


@pytest.fixture
def adopted(repo):
    """The same, optimized and committed."""
    repo.hook("run")
    repo.commit()
    return repo


@pytest.fixture
def no_optimizing(monkeypatch):
    return lambda: monkeypatch.setattr(eaves, "optimize", lambda *_, **__: pytest.fail("a model was optimized"))
