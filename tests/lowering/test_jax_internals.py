"""import-linter sees `jax` as one module, so it cannot hold this."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_one_module_alone_names_the_private_modules_of_jax():
    packages = ("eaves", "egraph", "lowering", "service", "tensor_ir")
    sources = (path for package in packages for path in (ROOT / package).rglob("*.py"))
    naming = [path for path in sources if re.search(r"\b_src\b", path.read_text())]
    assert naming == [ROOT / "lowering" / "jax_internals.py"]
