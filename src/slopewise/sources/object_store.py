"""S3, Google Cloud Storage and Azure through obstore, which accepts Polars' option names."""

import os
import posixpath
import re
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import obstore.store
from obstore.exceptions import BaseError, PermissionDeniedError, UnknownConfigurationKeyError

from slopewise.errors import Option, SlopewiseError
from slopewise.sources.stores import DirectoryFilter, FileInfo, StorageOptions, Store

_PROVIDER_PREFIX = re.compile(r"^(aws|google|azure_storage|azure)_")
_ENVIRONMENT_PREFIXES = dict(s3="AWS_", gs="GOOGLE_", az="AZURE_", abfs="AZURE_", abfss="AZURE_")
_ENDPOINT_OPTION = re.compile(r"endpoint(_url(_s3)?)?|base_url")
# obstore takes these as `client_options`, and the others as `config`.
_HTTP_OPTION = re.compile(r"allow_(http|invalid)|(\w+_)?timeout$|(http\d|pool|proxy)_|user_agent")
# Polars requires these as integers.
_INTEGER_OPTION = re.compile(r"max_retries|retry_\w+_ms|file_cache_ttl")
# obstore's `timeout` covers the whole response body and cannot be disabled. A large download may
# take any time, so only a stalled one times out.
_DEFAULT_TIMEOUTS = dict(timeout="1year", read_timeout="30s")
_DEFAULT_MAX_RETRIES = 2
# With more files than this, one listing is faster than a HEAD request for each.
_MAX_HEAD_REQUESTS = 16


def strip_provider_prefixes(options: StorageOptions) -> dict[str, str]:
    """The options without a prefix such as `aws_`, which most of them may have or omit."""
    return {_PROVIDER_PREFIX.sub("", k.lower()): str(v) for k, v in (options or {}).items()}


def _normalize_option(name: str, value: object) -> str | int:
    # A key that was read from a file often ends in a newline, on which the clients panic.
    text = str(value).strip()
    if not _INTEGER_OPTION.fullmatch(name):
        return text
    if not text.isdecimal():
        raise SlopewiseError(
            t"{Option('storage_options')} has {name}={value!r}; give a non-negative integer"
        )
    return int(text)


def _is_enabled(value: str | None) -> bool:
    return (value or "").lower() in ("true", "1", "on", "yes", "y")


class ObjectStore(Store):
    def __init__(self, url: str, options: StorageOptions) -> None:
        self.options: dict[str, Any] = {
            name: _normalize_option(name, value)
            for name, value in (options or {}).items()
            if value is not None
        }
        self._credential_provider: Any = None
        self._clients: dict[str, Any] = {}
        self._local_copies: dict[str, str] = {}
        # The roots that `walk_files` has listed, and the names in each directory under them.
        self._listed_roots: set[str] = set()
        self._directory_names: dict[str, set[str]] = {}
        scheme, _, bucket, *_ = self.normalize_path(url).split("/")
        prefix = _ENVIRONMENT_PREFIXES[scheme.removesuffix(":")]
        self._environment = {k: v for k, v in os.environ.items() if k.startswith(prefix) and v}
        if scheme == "s3:":
            self._load_aws_profile()
            self._resolve_aws_region(bucket)
        self._check_endpoints()

    def _get_settings(self) -> dict[str, str]:
        """The options, on top of the provider's environment variables."""
        return strip_provider_prefixes(self._environment) | strip_provider_prefixes(self.options)

    def _get_endpoints(self) -> dict[str, str]:
        settings = strip_provider_prefixes(self.options), strip_provider_prefixes(self._environment)
        found = ({k: v for k, v in s.items() if _ENDPOINT_OPTION.fullmatch(k)} for s in settings)
        return next(filter(None, found), {})

    def _check_endpoints(self) -> None:
        settings = self._get_settings()
        self._allows_http = any(
            _is_enabled(settings.get(k)) for k in ("allow_http", "use_emulator")
        )
        for name, url in self._get_endpoints().items():
            if "://" not in url:
                raise SlopewiseError(
                    t"{Option('storage_options')} has {name}={url!r}, which must begin with "
                    t"https:// or http://"
                )
            if url.lower().startswith("http://") and not self._allows_http:
                raise SlopewiseError(
                    t"{Option('storage_options')} needs allow_http=true for the unencrypted "
                    t"endpoint {url!r}; add it, or use https://"
                )

    def _load_aws_profile(self) -> None:
        """Resolve credentials and the endpoint once, so that listing and reading agree on them."""
        options, given = self.options, strip_provider_prefixes(self.options)
        if ("access_key_id" in given) != ("secret_access_key" in given):
            raise SlopewiseError(
                t"{Option('storage_options')} needs both aws_access_key_id and "
                t"aws_secret_access_key, or neither"
            )
        if "profile" in given and not find_spec("boto3"):
            raise SlopewiseError("aws_profile needs boto3; pip install boto3")
        needs_keys = "access_key_id" not in given and not _is_enabled(given.get("skip_signature"))
        if needs_keys and find_spec("boto3"):
            import boto3
            import botocore.session
            from obstore.auth.boto3 import Boto3CredentialProvider

            session = botocore.session.Session(profile=given.get("profile"))
            keys = session.get_credentials()
            # Polars and deltalake may not resolve a profile as boto3 does, so they get its keys.
            if keys and ("profile" in given or keys.method.endswith("-file")):
                names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
                options |= {n: key for n, key in zip(names, keys.get_frozen_credentials()) if key}
            elif keys:
                boto3_session = boto3.Session(botocore_session=session)
                self._credential_provider = Boto3CredentialProvider(boto3_session)
            endpoint = session.get_scoped_config().get("endpoint_url")
            if endpoint and not self._get_endpoints():
                options["aws_endpoint_url"] = endpoint
        for name in [name for name in options if name.lower() in ("aws_profile", "profile")]:
            del options[name]

    def _resolve_aws_region(self, bucket: str) -> None:
        """Look up the bucket's region only if no region and no endpoint is configured."""
        if strip_provider_prefixes(self.options).keys() & {"region", "default_region"}:
            return
        settings = self._get_settings()
        if region := settings.get("region") or settings.get("default_region"):
            self.options["aws_region"] = region
        elif not self._get_endpoints():
            from pyarrow import fs

            with suppress(OSError):  # the listing reports the cause
                self.options["aws_region"] = fs.resolve_s3_region(bucket)

    def _split_url(self, url: str) -> tuple[Any, str]:
        """The client for the URL's bucket, and the object key."""
        scheme, _, bucket, key = f"{url}/".split("/", 3)
        if (root := f"{scheme}//{bucket}") not in self._clients:
            self._clients[root] = self._create_client(root)
        return self._clients[root], key.removesuffix("/")

    def _create_client(self, root: str) -> Any:
        given = {name.lower(): str(value) for name, value in self.options.items()}
        http = {k: v for k, v in self._get_settings().items() if _HTTP_OPTION.match(k)}
        client_options: Any = _DEFAULT_TIMEOUTS | http | {"allow_http": self._allows_http}
        config: Any = {k: v for k, v in given.items() if _PROVIDER_PREFIX.sub("", k) not in http}
        max_retries = self.options.get("max_retries", _DEFAULT_MAX_RETRIES)
        while True:
            try:
                return obstore.store.from_url(
                    root,
                    config=config,
                    client_options=client_options,
                    retry_config={"max_retries": max_retries},
                    credential_provider=self._credential_provider,
                )
            except UnknownConfigurationKeyError as error:
                # Polars and deltalake have additional options. The message quotes the name.
                del config[str(error).split("'")[1]]

    def normalize_path(self, path: str) -> str:
        scheme, _, location = path.partition("://")
        if re.search(r"^[^/]*:[^/]*@|[?&](sig|X-\w+-Signature)=", location):
            raise SlopewiseError(
                t"a URL cannot contain credentials; pass them in {Option('storage_options')}"
            )
        return f"{scheme.lower().replace('s3a', 's3')}://{location.rstrip('/')}"

    def resolve_path(self, path: str) -> str:
        return path

    def _list_objects(self, directory: str) -> list[FileInfo]:
        client, key = self._split_url(directory)
        root = directory.removesuffix(key).rstrip("/")
        objects = client.list(key or None).collect()
        return [_build_file_info(f"{root}/{metadata['path']}", metadata) for metadata in objects]

    def path_exists(self, path: str) -> bool:
        return bool(self.get_file_info(path) or self.list_names(path))

    def list_names(self, directory: str) -> list[str]:
        if f"{directory}/".startswith(tuple(self._listed_roots)):
            return list(self._directory_names.get(directory, ()))
        client, key = self._split_url(directory)
        try:
            listing = client.list_with_delimiter(key or None)
        except BaseError as error:
            # For a listing, obstore gives the HTTP status only in the message.
            if re.search("401 Unauthorized|403 Forbidden", str(error)):
                raise PermissionError(str(error)) from None
            raise
        paths = [*listing["common_prefixes"], *(each["path"] for each in listing["objects"])]
        return [posixpath.basename(path) for path in paths]

    def get_file_info(self, path: str, real_path: str | None = None) -> FileInfo | None:
        client, key = self._split_url(path)
        # Access to a prefix may not include its own key. If it is denied too, the listing raises.
        with suppress(FileNotFoundError, PermissionDeniedError):
            # Some tools mark a directory with an empty object of the same name.
            if key and (metadata := client.head(key))["size"]:
                return _build_file_info(path, metadata)
        return None

    def walk_files(self, root: str, should_descend: DirectoryFilter) -> Iterator[FileInfo]:
        # One recursive listing takes far fewer requests than one for each directory.
        files = self._list_objects(root)
        self._listed_roots.add(f"{root}/")
        for path in (file.path for file in files):
            while path != root:
                path, _, name = path.rpartition("/")
                self._directory_names.setdefault(path, set()).add(name)
        return (file for file in files if file.path not in self._directory_names)

    def stat_files(self, paths: Collection[str]) -> dict[str, FileInfo]:
        if len(paths) > _MAX_HEAD_REQUESTS:
            # `commonpath` collapses the two slashes after the scheme.
            directory = posixpath.commonpath(paths).replace(":/", "://", 1)
            if "://" in directory:
                return {file.path: file for file in self._list_objects(directory)}
        return super().stat_files(paths)

    def read_bytes(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        client, key = self._split_url(path)
        if end is None:
            return bytes(client.get(key).bytes())[start:]
        return bytes(client.get_range(key, start=start, end=end))

    def get_local_path(self, path: str) -> str:
        if path not in self._local_copies:
            client, key = self._split_url(path)
            suffix = posixpath.splitext(path)[1]
            with NamedTemporaryFile(prefix="slopewise-", suffix=suffix, delete=False) as copy:
                weakref.finalize(self, Path(copy.name).unlink, missing_ok=True)
                copy.writelines(client.get(key))
            self._local_copies[path] = copy.name
        return self._local_copies[path]


def _build_file_info(url: str, metadata: Mapping[str, Any]) -> FileInfo:
    # A listing and a HEAD request may differ in fractions of a second and in the ETag's quotes.
    seconds = int(metadata["last_modified"].timestamp())
    etag = (metadata["e_tag"] or "").removeprefix("W/").strip('"')
    version = f"{metadata['size']}:{seconds}:{etag}"
    return FileInfo(url, url, metadata["size"], version, version, 0.0 if etag else seconds + 1.1)
