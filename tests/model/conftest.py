import jax
import pytest


@pytest.fixture
def fast_compilation():
    """Skips LLVM's optimizations, which take a third of a test with many tiny models."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
