"""What counts as a secret, for masking and for export: the names that hold one, and the shapes that give one away."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache, lru_cache
from typing import NamedTuple
from urllib.parse import unquote

OUR_TOKEN = "sdt_[0-9a-f]{8}_[0-9a-f]{64}"  # noqa: S105
LONGEST_FINDING = 8_192  # Bytes. To judge a place in a text, `find` needs no more than this on each side.
_LONG = 16  # Characters. A shorter value may well be an ordinary word.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRET_WORDS = _words(
    "secret secrets password passwords passwd passphrase "
    "pgpassword dbpassword dbpass sshpass apikey secretkey authtoken accesstoken"
)
_SECRET_LAST_WORDS = _words("auth authorization cookie cookies credential credentials")
# In code and data, most keys and tokens are no secrets. These words need a qualifier, or must name a variable.
_AMBIGUOUS_WORDS = _words("key keys token credential credentials pass pwd pat")
_QUALIFIERS = _words(
    "api access account auth authorization bearer encryption oauth private refresh secret signing subscription "
    "anthropic aws azure gemini openai"
)
# Before an ambiguous word, these give it another meaning: `eos_token`, `s3_key`, `LOW_PASS`.
_OTHER_MEANINGS = _words(
    "page continuation max bos eos pad unk cls sep mask image special start end stop "
    "s blob object batch layer sort low high band qc"  # Digits are no part of a word, so `s3` is `s`.
)
_PUBLIC_KEYS = _words("public gpg cache inchi idempotency")  # Keys that look generated, and are no secrets.
_VERBS = _words("get list create delete reset change check use require allow ask")  # As in the tool `get_secret`.
# A name that ends in one of these says something about a secret, and does not hold it.
_DESCRIPTIVE_WORDS = _words(
    "file path dir url uri endpoint host domain name names user username env var type kind mode model provider "
    "region version level format policy description budget limit length count ttl timeout commit sha hash digest "
    "checksum title email scope scopes method scheme header audience issuer tenant stdin pattern columns backend"
)

_FLAGS = _words("true false yes no on off none null auto default required allow deny ask 0 1 string str")
# Where to find a secret, or what stands in for one.
_REFERENCE = re.compile(
    r"(\w+ )?(\$\{.*\}|\$[A-Z_]+|\{\{.*\}\}|<[\w|/ -]+>|\[(REDACTED:[^\]]*|NOT RECORDED)\])"
    r"|[A-Z_]+_(KEY|TOKEN|SECRET|PASSWORD)"
)
_PATH = re.compile(r"(~|\.{1,2}|/[A-Za-z][a-z0-9._-]{2,})(/[\w. @+-]*)*")
# A password may hold a slash, unless it reads as a port and a path. `docker://image:tag@sha256:...` has no login.
_LOGIN_IN_URL = re.compile(r"[\w+]{0,30}://([^\s/:@\[]*)(?::([^\s/]+|(?!\d*/)[^\s@]{1,200}))?@(?!sha256:)")
_SIGNATURE_IN_URL = re.compile(r"[?&](?:[\w-]{0,20}signature|sig)=([\w%+/=~.-]{16,})", re.IGNORECASE)
_CONNECTION_STRING = re.compile(r"\w+(?: \w+)?=|jdbc:")
_PASSWORD_IN_CONNECTION_STRING = re.compile(
    r"""(?<![^; ])(?:password|pwd)=(?:'([^']+)'|"([^"]+)"|\{([^}]{1,200})\}|([^;\s]+))""", re.IGNORECASE
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class _Name(Enum):
    """How strongly a name says that its value is a secret."""

    CERTAIN = auto()  # `client_secret`, `DB_PASS`
    LIKELY = auto()  # `LAB_KEY`, `secret_key_base`
    POSSIBLE = auto()  # `hub_token`, `API_KEY_USER`
    SILENT = auto()  # `layer`, `key`
    HARMLESS = auto()  # `log_level`, `eos_token`


def words_of(name: str) -> list[str]:
    """The words of a name in snake, kebab or camel case, in lower case."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())


@lru_cache(maxsize=4096)
def _judge(name: str, *, is_variable: bool) -> _Name:
    words = words_of(name)
    last = words[-1] if words else ""
    is_variable = is_variable or name.isupper()
    is_qualified = not _QUALIFIERS.isdisjoint(words) or words[-2:] == ["session", "token"]
    if "webhook" in words and last in ("webhook", "url"):
        return _Name.POSSIBLE
    if last == "key" and not _PUBLIC_KEYS.isdisjoint(words[-2:]):
        return _Name.HARMLESS
    if _says_something_else(words, is_variable=is_variable):
        mentions_secret = not (_SECRET_WORDS | _SECRET_LAST_WORDS).isdisjoint(words) or (
            not _AMBIGUOUS_WORDS.isdisjoint(words) and (is_variable or is_qualified)
        )
        return _Name.POSSIBLE if mentions_secret else _Name.HARMLESS
    if last in _SECRET_WORDS or last in _SECRET_LAST_WORDS or (last in _AMBIGUOUS_WORDS and is_qualified):
        return _Name.CERTAIN
    if not _SECRET_WORDS.isdisjoint(words):
        return _Name.LIKELY
    if _AMBIGUOUS_WORDS.isdisjoint(words):
        return _Name.SILENT
    if last in ("pass", "pwd") and words[0] in ("db", "database", "smtp"):
        return _Name.CERTAIN
    if is_variable and last in ("token", "pass", "pwd", "pat"):
        return _Name.CERTAIN
    if is_variable or is_qualified:
        return _Name.LIKELY
    return _Name.POSSIBLE if last in ("token", "pat") else _Name.SILENT


def _says_something_else(words: list[str], *, is_variable: bool) -> bool:
    """Whether a name is like `api_key_file`, `client_id`, `get_secret` or `eos_token`."""
    if not words:
        return False
    if words[-1] in _AMBIGUOUS_WORDS and not _OTHER_MEANINGS.isdisjoint(words[-2:]):
        return True
    return words[-1] in _DESCRIPTIVE_WORDS or words[-1] == "id" or (words[0] in _VERBS and not is_variable)


def is_secret(name: str, value: str, *, is_variable: bool = False) -> bool:
    """Whether a value is a secret, going by its name. `is_variable` is for environment variables and HTTP headers."""
    judged = _judge(name, is_variable=is_variable)
    if judged in (_Name.SILENT, _Name.HARMLESS) or is_no_secret(value):
        return False
    if name == "PWD" and value.startswith("/"):  # The working directory, whatever characters it has.
        return False
    if judged is _Name.LIKELY:
        # A generated secret has a digit, while `LAYER_KEY = "normalised_counts"` is just code.
        return len(value) >= _LONG and (is_variable or _has_digit(value))
    return judged is _Name.CERTAIN or looks_generated(value)


def may_be_secret(name: str, value: str) -> bool:
    """Whether to hide a value in a place that is made for secrets, such as the `env` of an MCP server."""
    if is_no_secret(value) or re.fullmatch(r"\d{1,5}(\.\d+)?(e-?\d+)?", value):  # A port, a count or a rate.
        return False
    return not _says_something_else(words_of(name), is_variable=True) or looks_generated(value)


def is_harmless(name: str) -> bool:
    """Whether a header or variable of this name holds no secret even if it looks generated, as `X-Request-Id` does."""
    return _judge(name, is_variable=True) is _Name.HARMLESS


def names_secrets(name: str) -> bool:
    """Whether a mapping or list of this name is made for secrets, as `domain_secrets` and `api_keys` are."""
    return _judge(name, is_variable=False) is _Name.CERTAIN


def suggests_secret(name: str) -> bool:
    """Whether the name of an environment variable is reason enough to hide even a short value."""
    return _judge(name, is_variable=True) in (_Name.CERTAIN, _Name.LIKELY)


def is_no_secret(value: str) -> bool:
    """Whether a value is empty, a flag, a reference such as `${API_KEY}`, or a path."""
    value = value.strip()
    if not value or value.lower() in _FLAGS or _REFERENCE.fullmatch(value):
        return True
    # One base64 key in 64 begins with a slash. A folder that is named by a hash or a UUID has no capitals.
    return bool(_PATH.fullmatch(value)) and not any(
        looks_generated(part) and not part.islower() for part in value.split("/")
    )


def looks_generated(value: str) -> bool:
    """Whether a value has a UUID, or a long run of letters mixed with digits."""
    runs = re.findall(r"[A-Za-z0-9]{16,}", value)
    return any(not run.isalpha() and not run.isdigit() for run in runs) or bool(_UUID.search(value))


def is_distinctive(secret: str) -> bool:
    """Whether a secret can be told from ordinary text. One that cannot, such as `postgres`, is masked only in place."""
    if len(secret) >= _LONG:
        return True
    return len(secret) >= 8 and bool(re.search("[A-Za-z]", secret) and re.search(r"[^A-Za-z_./ -]", secret))


def _has_digit(text: str) -> bool:
    return bool(re.search("[0-9]", text))


@lru_cache(maxsize=4096)
def secrets_of_variable(name: str, value: str) -> tuple[str, ...]:
    """The secrets to look for in text, given an environment variable: its value, or parts such as a URL's password."""
    whole = [value] if is_secret(name, value, is_variable=True) else []
    return tuple(secret for secret in [*whole, *secrets_inside(value)] if is_distinctive(secret))


def secrets_inside(setting: str) -> list[str]:
    """The secrets that a setting's text shows by their shape, as in a URL, a connection string or a header line."""
    if len(setting) < 8:
        return []
    secrets = [found.secret.decode(errors="ignore") for found in find(setting.encode(errors="ignore"), is_setting=True)]
    for login in _LOGIN_IN_URL.finditer(setting) if "@" in setting else ():
        user, password = login.groups()
        if password and not is_no_secret(password):
            # A password such as `postgres` is recognised only together with what comes before it.
            secrets += [password, unquote(password)] if is_distinctive(password) else [login[0]]
        if looks_generated(user):  # As in `https://TOKEN@github.com`.
            secrets.append(user)
    for signature in _SIGNATURE_IN_URL.findall(setting):
        secrets += [signature, unquote(signature)]
    if _CONNECTION_STRING.match(setting):
        passwords = map("".join, _PASSWORD_IN_CONNECTION_STRING.findall(setting))
        secrets += [password for password in passwords if len(password) >= 4 and not is_no_secret(password)]
    return secrets


class Found(NamedTuple):
    """A likely secret in a text. `what` describes it without quoting it."""

    what: str
    secret: bytes
    position: int


# Each pattern begins with a literal, which `re` finds quickly. One combined pattern would be ten times slower.
_KEY_FORMATS = {
    "an API key": rb"sk-(?:(?:proj|ant|or|live|svcacct)-[\w-]{16}|[\w-]{0,20}?[A-Za-z0-9]{20})[\w-]{0,300}",
    "a ScienceDiscovery token": OUR_TOKEN.encode(),
    "a Stripe key": rb"sk_live_[A-Za-z0-9]{20,200}",
    # A peptide's sequence can begin with AKIA too, so require a digit or a letter that is no amino acid.
    "an AWS access key": rb"AKIA(?=[A-Z]{0,15}[0-9BJOUXZ])[A-Z0-9]{16}(?![A-Za-z0-9])",
    "a GitHub token": rb"g(?:h[opsur]_[A-Za-z0-9]{30,200}|ithub_pat_\w{40,200})",
    "a GitLab token": rb"glpat-[\w-]{20,200}",
    "a Google API key": rb"AIza[\w-]{35}(?![\w+/-])",
    "a Hugging Face token": rb"hf_[A-Za-z0-9]{34}(?!\w)",
    "a Slack token": rb"xox[abprs]-[0-9]{5}[\w-]{10,200}",
}
# In these, the secret is the group.
_OTHER_FORMATS = {
    "a private key": (
        rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\{1,4}[rn]){1,40}"
        rb"([A-Za-z0-9+/-]{7}(?:[A-Za-z0-9+/=\s]|\\{1,4}[rn/]){0,6000})"
    ),
    "a bearer token": rb"Bearer (?=[\w.~+/-]{0,200}?[0-9])([\w.~+/-]{20,6000}=*)",
    "an authorization header": rb"uthorization: (?:Basic|[Tt]oken) (?![A-Z_]+\b)([\w+/-]{16,6000}=*)",
    "a password in a URL": rb"://[\w.%-]{0,100}:(?![$%*{<\[]|(?i:password@))([^\s/@\"'\\]{8,200})@(?!sha256:)\w",
}

# Assignments such as `api_key = VALUE`, matched in lower-cased text. JSON may have escaped the quotes, more than once.
# The groups are the rest of the name after the keyword, the value, and the character that follows the value.
_KEYWORDS = (b"key", b"token", b"secret", b"pass", b"credential", b"pwd", b"_pat")
_QUOTE = rb"""\\{0,7}["']?"""
_VALUE = rb"""([^\s"'\\,;&<>(){}\[\]\x00-\x1f\x7f-\xff]{%d,6000})"""
_ASSIGNED = rb"([\w-]{0,40}+)" + _QUOTE + rb"[ \t]{0,9}[:=][ \t]{0,9}" + _QUOTE + _VALUE + rb"(.?)"
_EXAMPLE = r"[$%*~]|[a-z]+://|sha256:|-?\d*\.\d+$|[A-Za-z_]+(\.[A-Za-z_]+)+$|(?i:.*(your|placeholder|change.?me|xxxx))"


@cache
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    """Compiled on first use, so that a command that looks for no secrets starts no slower."""
    return re.compile(pattern)


def find(text: bytes, *, is_setting: bool = False) -> Iterator[Found]:
    """The likely secrets in any text. A setting is neither code nor prose, so there short values count too."""
    yield from _assigned_secrets(text, is_setting=is_setting)
    for what, pattern in _KEY_FORMATS.items():
        for match in _compiled(pattern).finditer(text):
            if not _is_inside_other_data(text, match.start()):
                yield Found(what, match[0], match.start())
    for what, pattern in _OTHER_FORMATS.items():
        for match in _compiled(pattern).finditer(text):
            yield Found(what, match[1], match.start())


def _assigned_secrets(text: bytes, *, is_setting: bool) -> Iterator[Found]:
    lowered = text.lower()
    assigned = _ASSIGNED % (4 if is_setting else _LONG)
    for keyword in _KEYWORDS:
        for match in _compiled(keyword + assigned).finditer(lowered):
            before = re.search(rb"(?:\\[nrt])?([\w-]*)$", text[max(0, match.start() - 60) : match.start()])
            name = ((before[1] if before else b"") + text[match.start() : match.end(1)]).decode()
            value = text[match.start(2) : match.end(2)].decode()
            is_code = match[3] in (b"(", b"[") or value == name  # A call, a subscript, or an argument passed on.
            if is_code or re.match(_EXAMPLE, value[:80]):
                continue
            # A person's password may have no digit. In code that would be a name, but not in `NAME=value`.
            is_bare = b" " not in text[match.end(1) : match.start(2)] and (is_setting or name.isupper())
            is_in_query = is_setting and text[: match.start()].endswith((b"?", b"&"))
            is_variable = is_in_query or name.isupper()
            if not is_setting and _judge(name, is_variable=is_variable) is _Name.POSSIBLE:
                continue  # Data is full of ids such as `sample_token`.
            if (is_bare or _has_digit(value)) and is_secret(name, value, is_variable=is_variable):
                yield Found(f"a value for {name}", value.encode(), match.start())


def _is_inside_other_data(text: bytes, position: int) -> bool:
    """Whether what looks like a key's prefix is part of a word, or occurs by chance in base64.

    A key is short and stands alone. Base64 is one long word, or lines of equal length.
    """
    before = _with_real_line_breaks(text[max(0, position - 300) : position]).split(b"\n")
    after = _with_real_line_breaks(text[position : position + 600]).split(b"\n")
    if re.search(rb"(?:[A-Za-z0-9]|[\w+/-]{24}[_-])$", re.sub(rb"\\[a-z]$", b" ", before[-1][-25:])):
        return True
    if re.match(rb"[\w+/-]{256}", after[0]):
        return True
    line = before[-1] + after[0]
    neighbours = [other for other in before[-2:-1] + after[1:2] if not other.startswith(after[0][:3])]
    is_base64_line = _compiled(rb"[\w+/-]{60,}").fullmatch
    return any(len(other) == len(line) and is_base64_line(other) and is_base64_line(line) for other in neighbours)


def _with_real_line_breaks(text: bytes) -> bytes:
    return re.sub(rb"(?:\r|\\+r)?(?:\n|\\+n)", b"\n", text)
