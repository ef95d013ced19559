import pytest


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    from scripted_server import scripted_server

    with scripted_server(tmp_path_factory.mktemp("scripted")) as engine_and_clients:
        yield engine_and_clients


@pytest.fixture
def clients(served):
    return served[1]


@pytest.fixture
def script(served, monkeypatch):
    from scripted_server import Script

    script = Script(served[0].files.tokenizer, monkeypatch)
    script.say("Hi.")
    return script
