"""The service's settings, from EVALSVC_* environment variables."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    HttpUrl,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from evalsvc import limits
from evalsvc.errors import InputError
from evalsvc.runtime import total_memory
from evalsvc.runtime.compute import CORES

_MIN_BYTES_PER_WORKER = 2 * 10**9
_MAX_WORKERS = 8


def _get_default_data_directory() -> Path:
    try:
        return user_data_path("evalsvc").expanduser()
    except RuntimeError:
        detail = "This user has no home directory. Set EVALSVC_DATA_DIR to a writable directory."
        raise InputError("invalid_setting", detail) from None


def _split_names(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _lowercase_names(names: list[str]) -> list[str]:
    return [name.lower() for name in names]


def _normalize_public_url(text: str) -> str:
    """Normalize the URL `text` as browsers serialize an origin, without a trailing slash."""
    url = str(HttpUrl(text)).rstrip("/")
    if not re.fullmatch(r"https?://[^/@]+(/[\w.~-]+)*", url):
        raise ValueError(
            "Expected an HTTP(S) URL without credentials, query or fragment, such as "
            "https://example.com/evalsvc"
        )
    if re.match(r"/(v1|datasets|runs|static)(/|$)", urlsplit(url).path):
        raise ValueError("The URL path must not start with /v1, /datasets, /runs or /static")
    return url


_Names = Annotated[list[str], NoDecode, BeforeValidator(_split_names)]


class Settings(BaseSettings):
    """The server's configuration. Each field is read from EVALSVC_<FIELD NAME>."""

    model_config = SettingsConfigDict(env_prefix="EVALSVC_", hide_input_in_errors=True)

    public_url: Annotated[str, AfterValidator(_normalize_public_url)] | None = None
    allowed_hosts: Annotated[_Names, AfterValidator(_lowercase_names)] = []
    open_without_token: bool = False
    write_token: SecretStr | None = None
    submit_token: SecretStr | None = None
    read_token: SecretStr | None = None
    # An unset shell variable expands to an empty string, which must not leave main unprotected.
    protected_branches: Annotated[_Names, Field(min_length=1)] = ["main", "master"]
    data_dir: Path = Field(default_factory=_get_default_data_directory)
    database_url: SecretStr | None = None
    blob_url: SecretStr | None = None
    memory_bytes: int = Field(default_factory=total_memory.get_total_memory_bytes, gt=0)
    cache_bytes: int | None = Field(default=None, ge=0)
    work_bytes: int | None = Field(default=None, gt=0)
    processes: int | None = Field(default=None, ge=1)
    request_seconds: float = Field(default=300, gt=0, le=10**6)
    queue_length: int = Field(default=100, ge=1)
    upload_timeout: float = Field(default=60, gt=0)
    shutdown_seconds: int = Field(default=25, ge=1)
    max_jobs: int = Field(default=10_000, ge=1)
    worker_timeout: float = Field(default=30, ge=1)
    max_body_bytes: int = Field(default=limits.BODY_BYTES, gt=0)

    @model_validator(mode="after")
    def _check_secrets(self) -> Self:
        # An unset secret expands to "", which must not disable authentication or change the store.
        for name, value in self:
            if isinstance(value, SecretStr) and not value.get_secret_value().strip():
                raise ValueError(f"EVALSVC_{name.upper()} is empty. Set a value, or unset it")
        tokens = list(filter(None, (self.write_token, self.submit_token, self.read_token)))
        if tokens and self.write_token is None:
            raise ValueError(
                "EVALSVC_SUBMIT_TOKEN and EVALSVC_READ_TOKEN require EVALSVC_WRITE_TOKEN"
            )
        if len({token.get_secret_value().strip() for token in tokens}) < len(tokens):
            raise ValueError(
                "EVALSVC_WRITE_TOKEN, EVALSVC_SUBMIT_TOKEN and EVALSVC_READ_TOKEN must all differ"
            )
        return self

    @property
    def sqlite_file(self) -> Path:
        return self.data_dir / "evalsvc.sqlite"

    @property
    def path_prefix(self) -> str:
        return urlsplit(self.public_url or "").path

    @property
    def public_origin(self) -> str | None:
        return self.public_url and self.public_url.removesuffix(self.path_prefix)

    # Of memory_bytes, regular workers get 2/3, uploads 1/6, and the reserved worker and unread
    # responses 1/16 each.

    @property
    def worker_count(self) -> int:
        by_cores = min(max(CORES, 2), _MAX_WORKERS)
        by_memory = max(self.memory_bytes // _MIN_BYTES_PER_WORKER, 1)
        return self.processes or min(by_cores, by_memory)

    @property
    def worker_bytes(self) -> int:
        return self.memory_bytes * 2 // 3 // self.worker_count

    @property
    def worker_cache_bytes(self) -> int:
        if self.cache_bytes is None:
            return min(1024**3, self.worker_bytes // 4)
        return self.cache_bytes // self.worker_count

    @property
    def reserved_worker_bytes(self) -> int:
        return min(self.memory_bytes // 16, self.worker_bytes)

    @property
    def upload_bytes(self) -> int:
        return self.memory_bytes // 6

    @property
    def response_bytes(self) -> int:
        return self.memory_bytes // 16

    def is_protected_branch(self, branch: str | None) -> bool:
        """Return whether only the write token may store runs on `branch`."""
        if branch is None:
            return False
        return any(fnmatchcase(branch, pattern) for pattern in self.protected_branches)


def read_settings() -> Settings:
    """Read the settings from the environment. Raises InputError that names an invalid variable."""
    try:
        return Settings()
    except ValidationError as error:
        first_error = error.errors()[0]
        names = "".join(f"EVALSVC_{str(name).upper()}: " for name in first_error["loc"])
        reason = first_error["msg"].removeprefix("Value error, ")
        raise InputError("invalid_setting", f"{names}{reason}.") from None
