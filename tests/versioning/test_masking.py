"""What is masked, and what is not. `tests/product/test_no_leaks.py` follows secrets through every way in."""

import dataclasses
import hashlib
import json
import shlex
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import refused
from versioning.payloads.masking import Masker

# Made-up values.
RANDOM = "q7Zp2LmX9vTb4NcR8sWd1KyH6fGj3AeU"
PEM = "-----BEGIN PRIVATE " + f"KEY-----\n{RANDOM}/+\n+{RANDOM[::-1]}==\n-----END PRIVATE KEY-----"
SHA = hashlib.sha256(b"results").hexdigest()
MARK = "[REDACTED:S]"


def masker_of(secret):
    return Masker({"S": secret}, environment=False)


@pytest.mark.parametrize(
    "secret", [PEM, f"a\"b'c\\d/é 😀&<{RANDOM}", f"\\{RANDOM}\\", f'{RANDOM}"', "пароль-пароль", f"a %41\\n{RANDOM}%"]
)
@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda text: json.dumps(text)[1:-1],
        lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
        lambda text: json.dumps(json.dumps(text))[3:-3],
        lambda text: json.dumps(text)[1:-1].replace("/", "\\/").replace("<", "\\u003C"),
        lambda text: repr(text)[1:-1],
        lambda text: repr(text.encode())[2:-1],
        lambda text: json.dumps(repr(text)[1:-1])[1:-1],
        lambda text: shlex.quote(text)[1:-1],
        quote,
        quote_plus,
        lambda text: quote(quote(text, safe="")),
        lambda text: quote(json.dumps(text)[1:-1]),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n    "),
    ],
)
def test_a_known_secret_is_masked_however_it_is_escaped(secret, spell):
    text = f"before {spell(secret)} after"
    assert masker_of(secret).mask(text) == f"before {MARK} after"
    assert masker_of(secret).mask_bytes(b"\xff" + text.encode()) == b"\xff" + f"before {MARK} after".encode()


_AWKWARD = st.text("\\\"'/n\n %+é😀", max_size=4)


@given(_AWKWARD, _AWKWARD, _AWKWARD, _AWKWARD, _AWKWARD, st.booleans())
def test_masked_json_text_still_parses(before, start, middle, end, after, only_ascii):
    secret = f"{start}{RANDOM[:16]}{middle}{RANDOM[16:]}{end}"
    once = json.dumps({"k": before + secret + after, "next": 1}, ensure_ascii=only_ascii)
    for masked in (masker_of(secret).mask(once), json.loads(masker_of(secret).mask(json.dumps(once)))):
        value = json.loads(masked)
        assert (MARK in value["k"], value["next"]) == (True, 1)


def test_a_near_miss_of_a_secret_full_of_backslashes_does_not_hang():
    text = "ab" + ("\\" * 7 + "'") * 40 + "z"
    assert masker_of("ab" + "\\'" * 40 + "z!").mask(text) == text


def test_a_key_whose_variable_spells_out_its_line_breaks_is_masked_with_real_ones(monkeypatch):
    monkeypatch.setenv("SIGNING_KEY", PEM.replace("\n", "\\n"))
    assert Masker().mask(PEM) == "[REDACTED:SIGNING_KEY]"


@dataclasses.dataclass
class Client:
    api_key: str


def nested(value, depth):
    return nested({"inner": [value]}, depth - 1) if depth else value


@pytest.mark.parametrize("secret", [RANDOM, "Tr0ub4dor-3"])
@pytest.mark.parametrize(
    "settings_with",
    [
        lambda secret: {"fallbacks": [{"model": "m", "api_key": secret}]},
        lambda secret: nested({"clientSecret": secret}, 30),
        lambda secret: {"clients": (Client(secret),)},
        lambda secret: {"api_keys": {"openai": [secret]}},
        lambda secret: {"base_url": f"https://lab:{secret}@llm.example/v1"},
        lambda secret: {"url": f"https://llm.example/v1?alt=json&api_key={secret}"},
        lambda secret: {"dsn": f"Server=db;User Id=lab;Password={secret};"},
        lambda secret: {"mcpServers": {"db": {"command": "npx", "env": {"DB_PASS": secret}}}},
        lambda secret: {"mcpServers": {"db": {"command": "npx", "args": ["--api-key", secret, "--port", "1"]}}},
        lambda secret: {"dsn": f"Driver=ODBC;Pwd={secret};"},
        lambda secret: {"mcpServers": {"db": {"env": {"DB_PASS": secret}}}},
        lambda secret: {"provider": {"type": "object", "api_key": secret}},
        lambda secret: {"variables": [{"type": "string", "name": "API_KEY", "value": secret}]},
        lambda secret: {"openai_key": secret},
        lambda secret: {"headers": {"Authorization": f"Bot {secret}"}},
        lambda secret: {"extra_headers": {"X-Auth-Token": secret}},
        lambda secret: {"headers": [("Authorization", f"Bearer {secret}")]},
        lambda secret: {"env": [{"name": "GH_PAT", "value": secret}]},
        lambda secret: {"tools": [{"domain_secrets": [{"domain": "a.example", "name": "LAB_ID", "value": secret}]}]},
    ],
)
def test_a_secret_among_settings_is_masked_there_and_wherever_it_is_quoted(settings_with, secret):
    masker, settings = Masker(environment=False), settings_with(secret)
    assert secret not in json.dumps(masker.mask_settings(settings, "request"))
    assert masker.has_masked
    assert settings == settings_with(secret)
    assert secret not in masker.mask(f"401: {secret} is wrong")


@pytest.mark.parametrize(
    "settings",
    [
        {"data": f"https://bucket.example/a.csv?X-Amz-Expires=60&X-Amz-Signature={RANDOM}"},
        {"data": f"https://blob.example/a.csv?sv=2024-11-04&sig={RANDOM}%3D"},
        {"data": f"https://bucket.example/a.csv?X-Amz-Security-Token={RANDOM * 20}"},
        {"base_url": f"https://lab:a/{RANDOM}@llm.example/v1"},
        {"dsn": f"host=db password='a b{RANDOM}'"},
        {"dsn": f"Server=db;Password=é&{RANDOM};"},
        {"auth_header": RANDOM, "check_api_key": RANDOM},
        {"mcpServers": {"db": {"command": "npx", "env": {"DB_URL": f"lab:{RANDOM}@tcp(db)/lims"}}}},
    ],
)
def test_no_part_of_an_awkward_secret_stays_in_its_setting(settings):
    assert RANDOM[-12:] not in json.dumps(Masker(environment=False).mask_settings(settings, "request"))


@pytest.mark.parametrize("name", ["OPENAI_API_KEY_USER", "MODAL_TOKEN_ID", "GPG_SIGNING_KEY", "SSHPASS", "S3_KEY"])
def test_a_generated_value_is_a_secret_if_its_variable_mentions_one(name, monkeypatch):
    monkeypatch.setenv(name, RANDOM)
    assert Masker().mask(RANDOM) == f"[REDACTED:{name}]"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PWD", f"/scratch/work/{SHA}"),
        ("PWD", "/home/josé/counts (2024)"),
        ("TOKEN_DIR", f"/scratch/{SHA}"),
        ("LAYER_KEY", "normalised_counts"),
        ("S3_KEY", "results/2024/counts.csv"),
        ("LOW_PASS", "butterworth4"),
        ("IMAGE_TOKEN", "[IMG_START]"),
    ],
)
def test_an_ordinary_variable_is_no_secret(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert Masker().mask(value) == value


@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"SEED": "123456", "DATASET": "cifar10", "LR": "0.001"}},
        {"task": "Find the password: hunter22", "problem_statement": "Parsing secret=value fails."},
        {"tools": [{"parameters": {"properties": {"secret": {"enum": ["alpha", "beta"]}}}}]},
        {"tools": [{"parameters": {"auth": {"type": "str", "help": "How to log in to the archive"}}}]},
        {"aws_s3_key": "results/2024/counts.csv", "image": f"docker://ubuntu:noble-20240801@sha256:{SHA}"},
        {"auth": {"audience": "https://api.example.org/v1"}, "args": ["--password-stdin", "registry.example/lab1"]},
        {"url": "http://localhost:8080/users/ada@example.org", "headers": {"X-Request-Id": SHA}},
        {"max_tokens": 100, "token_budget": "4000", "tokenizer": "bert-base-uncased-2024", "eos_token": "<|end|>"},
        {"key": SHA, "keys": ["obs", "var"], "LAYER_KEY": "normalised_counts", "session_key": "mouse_12"},
        {"prompt_cache_key": RANDOM, "revision": SHA, "first_pass": "coarse", "auth": {"type": "oauth2"}},
        {"api_key": "${LAB_KEY}", "api_key_env": "LAB_KEY", "private_key": "~/.ssh/id", "password": None},
        {"api_key": "[REDACTED:api_key]", "env": {"name": "CartPole-v1", "task": "balance"}},
        {"headers": {"anthropic-beta": "context-1m-2025-08-07", "Idempotency-Key": RANDOM, "X-Title": "Lab"}},
        {"tools": [{"input_schema": {"type": "object", "properties": {"password": {"default": "changeme123"}}}}]},
        {"tools": [{"parameters": {"api_key": {"type": "string", "description": "A key"}, "password": "string"}}]},
        {"system": f"Try postgres://me:{RANDOM}@db", "messages": [{"role": "user", "password": RANDOM}]},
        {"tools": {"get_secret": {"doc": "Reads a secret from the vault"}}, "permissions": {"read_secrets": "deny"}},
        {"base_url": "https://llm.example:8443/v1?api-version=2024-10-21", "remote": "ssh://git@example.org/a"},
    ],
)
def test_settings_without_secrets_stay_exact(settings):
    masker = Masker(environment=False)
    assert masker.mask_settings(settings, "request") == settings
    assert not masker.has_masked


def test_a_short_or_common_value_is_masked_only_where_it_is_a_setting():
    env = {"DEBUG": "true", "RETRIES": "1", "LOG_LEVEL": "info", "LOGIN": "postgres", "NOTION": RANDOM}
    masker = Masker(environment=False)
    masked = masker.mask_settings({"password": "postgres", "mcpServers": {"a": {"env": env}}}, "behavior")
    assert masked["password"] == "[REDACTED:password]"
    assert masked["mcpServers"]["a"]["env"] == env | {"LOGIN": "[REDACTED:LOGIN]", "NOTION": "[REDACTED:NOTION]"}
    assert masker.mask(f"true 1 info postgres {RANDOM}") == "true 1 info postgres [REDACTED:NOTION]"


def test_a_login_that_is_added_to_a_tool_in_place_is_masked():
    masker, request = Masker(environment=False), {"tools": [{"type": "mcp"}]}
    assert masker.mask_settings(request, "request") == request
    request["tools"][0]["authorization"] = "short"
    for _turn in range(2):
        assert masker.mask_settings(request, "request")["tools"][0]["authorization"] == "[REDACTED:authorization]"


def test_settings_that_contain_themselves_are_refused():
    settings = {}
    settings["a"] = settings["b"] = settings
    with refused("LIMIT_EXCEEDED", "behavior"):
        Masker().mask_settings(settings, "behavior")
