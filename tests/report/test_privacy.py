import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.report.privacy import Censor

PLACES = [
    "https://me:{}@example.org/a.npz",
    "https://{}@example.org/a.git",
    "https://me:{}/x@example.org/a.npz",
    "curl 'https://example.org/a?sig={}&b=1' -o a",
    "s3://key:{}@bucket/a",
    'curl -H "Authorization: Basic {}" x',
    "curl -H 'PRIVATE-TOKEN: {}' x",
    "curl -u me:{} x",
    "HF_TOKEN={} python train.py",
    "export AWS_SECRET_ACCESS_KEY='a {}'; run",
    "login --password {} --verbose",
    "login --api-key={}",
    "wandb --hub_token {}",
    'echo {{"apiKey": "{}"}}',
]


@pytest.mark.parametrize("place", PLACES)
@given(secret=st.from_regex(r"Zq[A-Za-z0-9_%+=-]{4,20}", fullmatch=True))
def test_a_secret_is_taken_out_of_a_command(place, secret):
    assert "Zq" not in Censor()(place.format(secret))


def test_a_secret_is_known_by_its_name_or_its_flag():
    settings = {"env": {"WANDB_API_KEY": "Zq"}, "db": [{"password": 1234}], "a": ["--token", "Zq"]}
    assert Censor()(settings) == {
        "env": {"WANDB_API_KEY": "[hidden]"},
        "db": [{"password": "[hidden]"}],
        "a": ["--token", "[hidden]"],
    }


def test_the_value_of_a_secret_variable_is_hidden_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "Zq123456")
    monkeypatch.setenv("BEAMLINE", "Zq654321")
    shown = Censor(["BEAMLINE"])({"saw Zq123456": ["https://example.org/Zq654321/a"]})
    assert "Zq" not in json.dumps(shown)


def test_all_else_stays_as_it_is():
    settings = {
        "max_tokens": 512,
        "pad_token": 0,
        "tokenizer": "bpe",
        "passes": 40,
        "bypass": "yes",
        "command": "python -u train.py --lr=1e-3 --tokens 5 https://example.org:8080/a.npz",
    }
    assert Censor()(settings) == settings
