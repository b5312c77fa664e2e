import jax
import pytest

_EVENTS = []
jax.monitoring.register_event_duration_secs_listener(lambda event, seconds, **_: _EVENTS.append(event))


@pytest.fixture
def compiled():
    """A function that gives how often JAX has compiled since it was last asked."""

    def count():
        found = sum("backend_compile" in event for event in _EVENTS)
        _EVENTS.clear()
        return found

    count()
    return count
