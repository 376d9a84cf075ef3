from tests.scenario.conftest import load_text

__all__ = ["load_text"]
