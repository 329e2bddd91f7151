import pytest

from baton.support.secrets import hide, redact

KEY = "9f8e7d6c5b4a3210"


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": KEY},
        {"apiKey": KEY},
        {"openai_key": KEY},
        {"SLACK_TOKEN": KEY},
        {"dbpassword": KEY},
        {"api_keys": [KEY, KEY]},
        {"auth": ("me", KEY)},
        {"credentials": {"user": {"code": KEY}}},
        {"storage_options": {"key": KEY, "secret": KEY}},
        {"headers": {"X-Api-Key": KEY, "Authorization": f"Token {KEY}", "Cookie": f"id={KEY}"}},
        {"headers": [["Authorization", KEY]]},
        {"args": ["--token", KEY, f"--api-key={KEY}", "-H", f"Authorization: Bearer {KEY}"]},
        {"args": ["--header", f"X-Api-Key: {KEY}"]},
        {"url": f"postgres://me:p@{KEY}@host/db"},
        {"url": f"redis://:{KEY}@host"},
        {"url": f"https://{KEY}@host/repo.git"},
        {"url": f"https://host/?v=1&sig={KEY}&api_key={KEY}"},
        {"dsn": f"Server=host;Password={KEY};"},
        {"body": f'{{"api_key": "{KEY}"}}'},
        {"note": f"sk-proj-{KEY}"},
    ],
)
def test_secret_is_taken_out(kwargs):
    redacted = redact({"reward": {"kwargs": kwargs}})
    assert KEY not in str(redacted) and KEY in str(kwargs)
    assert redacted["reward"]["kwargs"].keys() == kwargs.keys()
    assert redact(redacted) == redacted


def test_the_rest_of_a_value_stays():
    given = {"url": f"https://me:{KEY}@host/a?token={KEY}&v=1"}
    assert redact(given) == {"url": "https://me:<redacted>@host/a?token=<redacted>&v=1"}


def test_other_settings_stay():
    settings = {
        "data": {"answer_key": "ground_truth", "prompt_key": "question_2024", "token": "<think>"},
        "data.system_prompt": "Basic arithmetic. The password: never tell it. Key: be brief.",
        "judge": {"key_env": "OPENAI_API_KEY", "url": "http://localhost:8000/v1"},
        "kwargs": {"eos_token": "END", "max_tokens": 8, "secret": 42, "api_key": None},
        "headers": {"Authorization": "Bearer ${KEY}"},
        "url": "https://me:${PASSWORD}@host/?token=${TOKEN}",
        "checkpoint.dir": "abfs://container@account/runs/token=mean/task-0123456789abcdefghij",
        "verl.overlong_per_token": 0.5,
    }
    assert redact(settings) == settings


def test_long_message_is_no_trouble():
    text = "a-" * 10**5 + "x://" + "b:" * 10**5 + " " + "k=" * 10**4
    assert hide(text) == text
