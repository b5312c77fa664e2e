"""How ONNX Runtime is set up as a contender and as a reference."""

import pytest

from eaves.frontends.onnx_runtime import Session
from tests.eaves.models import layer


def options_of(**settings):
    return Session(layer().SerializeToString(), **settings)._session.get_session_options()


def test_a_timed_session_spins_during_a_run_but_not_after_it():
    options = options_of(optimized=True)
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"
    with pytest.raises(RuntimeError, match="allow_spinning"):
        options.get_session_config_entry("session.intra_op.allow_spinning")


def test_a_reference_never_spins():
    assert options_of().get_session_config_entry("session.intra_op.allow_spinning") == "0"
