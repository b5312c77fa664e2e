"""The manual as a reader uses it: its commands and Python blocks run, and its links and paths lead somewhere.

A page's `sh` and `python` blocks run in order, in a folder that holds the files of examples/sample_models.py.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
from contextlib import ExitStack, redirect_stdout
from functools import cache
from io import StringIO
from itertools import dropwhile
from pathlib import Path

import onnx
import pytest
import typer.main
from typer.testing import CliRunner

import eaves
from lowering.kernels.ffi import kernels_are_loaded
from service.cli.main import app
from service.settings import Settings
from tests.eaves.models import normal, parse
from tests.programs import need

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
FOLDERS = {"benchmarks", "deploy", "docs", "eaves", "egraph", "examples", "lowering", "service", "tensor_ir", "tests"}
COMMANDS = typer.main.get_command(app)
ADDRESS = re.compile(r"https?://[\w.:-]+")

NO_OPENING_RUN = {
    "deploy.md": "It needs Docker.",
    "extending.md": "Its Python is a part of the source.",
    "hook.md": "It needs a repository, so hook/test_docs.py runs it.",
    "performance.md": "It needs the zoo.",
    "testing.md": "It opens with `make test`, which runs this file.",
}
"""Every other page must open with a block that runs here."""

NOT_RUN = {
    r"^pip install": "The tests' own environment is the install.",
    r"^make ": "It installs, or runs this file. The target must exist.",
    r"\bzoo\b|benchmarks[./](?!extraction)|tests\.fuzz|eaves calibrate": "It needs the zoo, or takes minutes.",
    r"^(docker|kubectl|debootstrap|export)\b|buildah": "It needs a container engine or a cluster.",
    r"--host 0\.0\.0\.0|eaves worker": "It listens beyond loopback, or needs a broker.",
    r"^eaves bench minilm": "It would double the tutorial's time. Other pages run `eaves bench`.",
    r"^eaves hook": "It needs a repository.",
}
"""Shell lines that are only checked: an `eaves` command must parse."""


def blocks(page, kinds="sh|python"):
    return re.findall(rf"(?ms)^```({kinds})\n(.*?)^```", PAGES[page].read_text())


def lines(block):
    return [line for line in block.replace("\\\n", "").splitlines() if shlex.split(line, comments=True)]


def is_run(line):
    return not any(re.search(pattern, line) for pattern in NOT_RUN)


class Reader:
    """Follows a page in the current folder, and keeps what it prints."""

    def __init__(self, serve):
        self.serve, self.url, self.printed, self.names = serve, "", [], {}

    def follow(self, page):
        for kind, block in blocks(page):
            for step in lines(block) if kind == "sh" else [block]:
                self.printed.append((self.shell if kind == "sh" else self.python)(ADDRESS.sub(self.url, step)))

    def python(self, block):
        """A block whose first line names a file is saved, and not run."""
        saved = re.match(r"# (\w+\.py)\n", block)
        Path(saved[1] if saved else "example.py").write_text(block)
        with redirect_stdout(StringIO()) as printed:
            if not saved:
                exec(compile(block, "example.py", "exec"), self.names)
        return printed.getvalue()

    def shell(self, line):
        words = re.sub(r"\$\(.*?\)", "", line)
        match [*dropwhile(lambda word: "=" in word, shlex.split(words, comments=True))], is_run(line):
            case ["eaves", *arguments], False:
                return self.eaves(line, [*arguments, "--help"])
            case ["make", target, *_], False:
                assert re.search(rf"(?m)^{target}:", (ROOT / "Makefile").read_text()), line
            case (["eaves", "serve", *_] | ["uvicorn", *_]) as command, True:
                self.url = self.serve(*command)
            case ["eaves", *arguments], True:
                return self.eaves(line, arguments)
            case [program, *_], True:
                return self.bash(program, line)
        return ""

    def eaves(self, line, arguments):
        """In this process, which saves the imports."""
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        return result.stdout

    def bash(self, program, line):
        need(program)
        script = f'curl() {{ command curl -sS --fail-with-body --noproxy "*" "$@"; }}; URL={self.url}; {line}'
        run = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
        if run.returncode and line.startswith("hf download"):
            pytest.skip(f"the model cannot be downloaded: {run.stderr[-300:]}")
        assert run.returncode == 0, f"{line}\n{run.stdout}{run.stderr}"
        return run.stdout


def installed(**variables):
    """The environment of a reader who has installed this checkout."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return {"PATH": path, "PYTHONPATH": str(ROOT), **variables}


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts a command on a free port of loopback, and gives its URL. Pages share a server, as each takes seconds."""

    @cache
    def start(*command):
        log = tmp_path_factory.mktemp("server") / "log"
        env = os.environ | installed(EAVES_DATA_DIR=str(log.parent), EAVES_WORKERS="1")
        with log.open("w") as file:
            server = subprocess.Popen([*command, "--port", "0"], stdout=file, stderr=file, env=env)
        servers.enter_context(server)
        servers.callback(server.terminate)
        deadline = time.monotonic() + 300
        while not (address := re.search(r"(http://127\.0\.0\.1:\d+)\s", log.read_text())):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        return address[1]

    with ExitStack() as servers:
        yield start


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """With a one-layer model.onnx, as a dozen pages optimize it. The README makes the real one for itself."""
    folder = tmp_path_factory.mktemp("samples")
    subprocess.run([sys.executable, ROOT / "examples" / "sample_models.py"], cwd=folder, check=True)
    text = "(float[1,3,128,128] image) => (float[1,4,8,8] features) { features = Conv<strides = [16, 16]>(image, w) }"
    onnx.save(parse(text, w=normal(4, 3, 3, 3)), folder / "model.onnx")
    return folder


@pytest.fixture
def reader(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "benchmarks"):
        Path(name).symlink_to(ROOT / name)
    for name, value in installed(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1").items():
        monkeypatch.setenv(name, value)
    return Reader(serve)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in ("architecture.md", "extending.md", "tutorial.md")]
)
def test_the_examples_run(page, reader, samples):
    if page == "pytorch.md" and not os.environ.get("CI"):
        pytest.importorskip("torch")
    if not any("sample_models.py" in block for _, block in blocks(page)):
        shutil.copytree(samples, ".", dirs_exist_ok=True)
    reader.follow(page)


def test_the_architecture_page_shows_the_real_graphs_and_rules(reader, samples):
    if not kernels_are_loaded():
        pytest.skip("the page shows the CPU kernels")
    shutil.copy(samples / "dense.onnx", ".")
    reader.follow("architecture.md")
    for _, listing in blocks("architecture.md", "text"):
        assert textwrap.indent(listing, "  ") in reader.printed[-1]
    egraphs = [json.loads(path.read_text()) for path in Path("stages").glob("egraph.*.json")]
    fired = {node["rule"] for egraph in egraphs for node in egraph["nodes"].values()} - {""}
    assert set(re.findall("<i>(.*?)</i>", (ROOT / "docs/images/egraph.dot").read_text())) == fired


def test_the_tutorial_gives_the_answers_that_it_shows(reader):
    reader.follow("tutorial.md")
    (_, similarities), (_, answer) = blocks("tutorial.md", "text|json")[-2:]
    assert similarities in reader.printed
    assert json.loads(reader.printed[-1]) == json.loads(answer)
    assert any("Verified against" in text and "FALLBACK" not in text for text in reader.printed)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in NO_OPENING_RUN])
def test_each_page_opens_with_a_task_and_a_block_that_runs(page):
    opening = re.match(r"(?s)# [^\n]+\n\n(\w.{,900}?)\n```(sh|python)\n(.*?)```", PAGES[page].read_text())
    assert opening and "\n#" not in opening[1] and "```" not in opening[1]
    if opening[2] == "sh":
        commands = [line for line in lines(opening[3]) if not line.startswith("pip install")]
        assert commands and all(map(is_run, commands))


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```|(?<!\[)`[^`\n]*`(?!\])", "", PAGES[page].read_text())
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', text):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / (name or page)
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_exist(page):
    """Those that start at one of the repository's folders or end in `.py`, and the modules that `python -m` runs."""
    text = PAGES[page].read_text()
    paths = re.findall(r"(?<![\w./:~-])(?:\.\./)?(\w+/[\w./*-]*)", text)
    paths += [name.replace(".", "/") + ".py" for name in re.findall(r"python -m ([\w.]+)", text)]
    ours = [path.rstrip(".") for path in paths if path.split("/")[0] in FOLDERS or path.endswith(".py")]
    assert [path for path in ours if not any(ROOT.glob(path))] == []
    saved = re.findall(r"(?m)^# (\w+\.py)$", text)
    names = {path.name for folder in FOLDERS for path in (ROOT / folder).rglob("*.*")}
    assert set(re.findall(r"`(\w+\.(?:py|cc|h))`", text)) - {*names, *saved} == set()


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[docs/(\S+)\]", PAGES["README.md"].read_text())
    assert set(listed) == PAGES.keys() - {"README.md"}


def test_every_command_flag_option_and_setting_is_described():
    flags = [[*flag.opts, *flag.secondary_opts][-1] for flag in COMMANDS.commands["optimize"].params]
    expected = {
        "cli.md": [f"`eaves {name}" for name in COMMANDS.commands] + [f"`{flag}" for flag in flags if flag[0] == "-"],
        "python.md": [f"`{name}`" for name in eaves.Options.model_fields],
        "report.md": [f"`{name}`" for name in eaves.Report.model_fields],
        "service.md": [f"`EAVES_{name.upper()}`" for name in Settings.model_fields],
    }
    for page, names in expected.items():
        text = PAGES[page].read_text()
        assert [name for name in names if name not in text] == [], page
