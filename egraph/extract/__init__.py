"""DAG extraction: one node per needed class, without cycles, at the least total cost."""

from egraph.extract.problem import Extraction, ExtractionProblem
from egraph.extract.search import extract

__all__ = ["Extraction", "ExtractionProblem", "extract"]
