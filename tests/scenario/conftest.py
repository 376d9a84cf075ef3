from pathlib import Path
from textwrap import dedent

import pytest

from verbs_cffi.scenario import ScenarioError, load_jobs


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    """Loads text or bytes as the file s.yaml."""
    monkeypatch.chdir(tmp_path)

    def load_content(content, **options):
        data = content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode()
        Path("s.yaml").write_bytes(data)
        return load_jobs(["s.yaml"], **options)

    return load_content


@pytest.fixture
def load_error(load_text):
    """Loads invalid content and returns the ScenarioError's message."""

    def get_error_message(content, **options):
        with pytest.raises(ScenarioError) as caught:
            load_text(content, **options)
        return str(caught.value)

    return get_error_message
