"""The report as one self-contained HTML page."""

from pathlib import Path

TEMPLATES = Path(__file__).with_name("templates")
THEME = TEMPLATES / "theme.css"
"""The colours and the type, which the service's page shares."""
