"""What any target must do. A new one is tested without being named here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import eaves
from eaves.targets import TARGETS
from tests.eaves.models import assert_matches, layer, normal, reference

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("target", [name for name, spec in TARGETS.items() if spec.platform == "cpu"])
def test_a_target_optimizes_runs_reports_and_saves(target, tmp_path):
    """The accelerators have their own tests, as they may not be attached."""
    model, inputs = layer(), {"x": normal(2, 64)}
    result = eaves.optimize(model, target)
    report = result.report
    assert (report.verification.status, report.fallback) == ("passed", None)
    assert report.after.predicted_seconds < report.before.predicted_seconds
    assert_matches(result.artifact.open()(inputs), reference(model, inputs))
    assert "<html" in result.report_html()
    for suffix in TARGETS[target].suffixes:
        assert result.save(tmp_path / f"model{suffix}")[0].stat().st_size


def test_the_target_in_the_manual_passes(tmp_path):
    """In a process of its own, since the options list the targets as they are imported."""
    source, entry = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / "extending.md").read_text())[-2:]
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "target.py").write_text(source)
    script = f"""
import pathlib
from eaves.targets import TARGETS, TargetSpec, __path__ as folders
folders.append({str(tmp_path)!r})
TARGETS.update({{{entry}}})
from tests.eaves.targets.test_every_target import test_a_target_optimizes_runs_reports_and_saves as check
check("toy", pathlib.Path({str(tmp_path)!r}))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
