"""The three clouds, against moto's server and Azurite on loopback."""

import base64
import gc
import gzip
import http.client
import io
import os
import re
import shutil
import subprocess
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote

import polars as pl
import pytest
from lakes import B, assert_fits, make_sales, write_int96_parquet

import slopewise as sw
from slopewise.cli import main
from slopewise.sources.exception_translation import translate_exceptions
from slopewise.sources.object_store import ObjectStore

boto3 = pytest.importorskip("boto3")
moto_server = pytest.importorskip("moto.server")

KEY, SECRET = "made-up-key-id", base64.b64encode(b"made-up-secret-value").decode()


class Cloud(NamedTuple):
    root: str
    options: dict[str, str]
    upload: Callable[[str, bytes], object]

    def write_object(self, key, content):
        if isinstance(content, pl.DataFrame):
            content.write_parquet(
                buffer := io.BytesIO(), compression="uncompressed", statistics=False
            )
            content = buffer.getvalue()
        self.upload(key, content)

    def fit(self, path, *columns):
        return sw.fit(f"{self.root}/{path}", *columns, storage_options=self.options)


@pytest.fixture(scope="module")
def moto():
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        keys = dict(aws_access_key_id=KEY, aws_secret_access_key=SECRET)
        yield url, keys, boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)
    server.stop()


@pytest.fixture(scope="module")
def s3(moto):
    url, keys, client = moto
    client.create_bucket(Bucket="shop")
    options = dict(aws_endpoint_url=url, aws_region="us-east-1", aws_allow_http="true", **keys)
    return Cloud("s3://shop", options, lambda k, b: client.put_object(Bucket="shop", Key=k, Body=b))


@pytest.fixture(scope="module")
def google(moto):
    """Google's XML interface follows S3's, so moto can stand in for a public bucket."""
    url, _, client = moto
    client.create_bucket(Bucket="open", ACL="public-read")

    def upload(key, content):
        client.put_object(Bucket="open", Key=key, Body=content, ACL="public-read")

    options = dict(google_base_url=url, google_skip_signature="true", allow_http="true")
    return Cloud("gs://open", options, upload)


@pytest.fixture(scope="module")
def azure():
    blob = pytest.importorskip("azure.storage.blob")
    if not (program := shutil.which("azurite-blob")):
        pytest.skip("needs Azurite: npm install -g azurite")
    flags = "--blobHost 127.0.0.1 --blobPort 0 --inMemoryPersistence --silent --disableTelemetry"
    command = [program, *flags.split(), "--skipApiVersionCheck"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"account:{SECRET}"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            matches = (
                re.search(r"listens on (http://127\S+)", regression) for regression in server.stdout
            )
            url = f"{next(filter(None, matches))[1]}/account"
            service = blob.BlobServiceClient(url, dict(account_name="account", account_key=SECRET))
            with service:
                shop = service.create_container("shop")
                options = dict(
                    azure_storage_account_name="account",
                    azure_storage_account_key=SECRET,
                    azure_storage_endpoint=url,
                    allow_http="true",
                )
                yield Cloud(
                    "az://shop", options, lambda k, b: shop.upload_blob(k, b, overwrite=True)
                )
        finally:
            server.kill()


@pytest.fixture(scope="module", params=["s3", "azure", "google"])
def cloud(request):
    cloud = request.getfixturevalue(request.param)
    cloud.write_object("lake/store=007/a.parquet", make_sales(1))
    cloud.write_object("lake/store=a%20b c/part-0.c000", make_sales(2))
    for marker in ("lake", "lake/store=007", "lake/_SUCCESS"):
        cloud.write_object(marker, b"")
    cloud.write_object("lake2/a.parquet", make_sales(3))
    cloud.write_object("text/a.csv", make_sales(4).write_csv().encode())
    cloud.write_object("text/b.csv.gz", gzip.compress(make_sales(5).write_csv().encode()))
    cloud.write_object("bad/a.parquet", b"this is not a Parquet file")
    return cloud


STORE_ROWS = pl.concat(
    make_sales(i).with_columns(store=pl.lit(s)) for i, s in [(1, "007"), (2, "a b c")]
)


@pytest.mark.parametrize(
    "paths", [["lake"], ["lake/*/*"], ["lake/store=007/a.parquet", "lake/store=a%20b c/"]], ids=str
)
def test_directories_globs_and_lists(cloud, paths):
    urls = [f"{cloud.root}/{path}" for path in paths]
    fit = sw.fit(urls, "y", "x", "store", storage_options=cloud.options)
    assert_fits(fit.table, STORE_ROWS, "store")


@pytest.mark.parametrize("root", ["abfs://shop", "abfss://shop@account.dfs.core.windows.net"])
def test_alternative_azure_urls(azure, root):
    azure.write_object("other/a.parquet", make_sales(1))
    assert_fits(azure._replace(root=root).fit("other", "y", "x", "g").table, make_sales(1))


def test_csv(cloud):
    fit = cloud.fit("text", "y", "x", "g")
    assert_fits(fit.table, pl.concat([make_sales(4), make_sales(5)]))
    later = fit.augment()
    del fit
    gc.collect()
    assert later.collect().height == 120


def test_int96_timestamps(cloud, tmp_path):
    path = write_int96_parquet(tmp_path / "a.parquet", B.with_columns(t=datetime(9999, 12, 31)))
    cloud.write_object("spark/a.parquet", path.read_bytes())
    assert cloud.fit("spark", "y", "x", "t").table["t"].item() == datetime(9999, 12, 31)


def test_refresh_sees_a_rewrite_of_the_same_size(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr("slopewise.sources.listing._MAX_WAIT_SECONDS", 0.0)
    state, url = tmp_path / "state.parquet", f"{cloud.root}/nights"
    for number in range(17):
        cloud.write_object(f"nights/{number}.parquet", make_sales(0))
    for seed in (1, 2, 3, 4):
        cloud.write_object("nights/a.parquet", make_sales(seed))
        fit = sw.refresh(state, url, "y", "x", "g", storage_options=cloud.options)
        assert_fits(fit.table, pl.concat([make_sales(0)] * 17 + [make_sales(seed)]))


def test_delta(cloud, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for seed in (1, 2):
        rows = make_sales(seed, groups=["a b", "c%"])
        deltalake.write_deltalake(
            tmp_path / "t", rows.to_arrow(), mode="overwrite", partition_by="g"
        )
    for file in (path for path in (tmp_path / "t").rglob("*") if path.is_file()):
        cloud.write_object(file.relative_to(tmp_path).as_posix(), file.read_bytes())
    assert_fits(cloud.fit("t", "y", "x", "g").table, rows)
    table = deltalake.DeltaTable(f"{cloud.root}/t", storage_options=cloud.options)
    assert_fits(sw.refresh(tmp_path / "s.parquet", table, "y", "x", "g").table, rows)
    for inside in ("t/*/*.parquet", "t/g=a%20b"):
        with pytest.raises(sw.SlopewiseError, match="Delta format"):
            cloud.fit(inside, "y", "x")


def test_iceberg(s3, tmp_path):
    options = s3.options
    catalog = pytest.importorskip("pyiceberg.catalog.sql").SqlCatalog(
        "local",
        uri=f"sqlite:///{tmp_path}/catalog.db",
        warehouse="s3://shop/house",
        **{"s3.endpoint": options["aws_endpoint_url"], "s3.region": "us-east-1"},
        **{"s3.access-key-id": KEY, "s3.secret-access-key": SECRET},
    )
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.sales", schema=make_sales(1).to_arrow().schema)
    table.append(make_sales(1).to_arrow())
    catalog.close()
    assert_fits(sw.fit(table, "y", "x", "g").table, make_sales(1))
    by_path = sw.fit(table.metadata_location, "y", "x", "g", storage_options=options)
    assert_fits(by_path.table, make_sales(1))


@pytest.mark.parametrize("profile", ["default", "work"])
def test_an_aws_profile_serves_listing_and_reading(s3, tmp_path, monkeypatch, profile):
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "credentials").write_text(f"[{profile}]\n{keys}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    # Were the profile ignored, the search for other keys would end here.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3.options["aws_endpoint_url"] + "/none")
    s3.write_object("private/a.parquet", make_sales(1))
    options = {
        name: s3.options[name] for name in ("aws_endpoint_url", "aws_region", "aws_allow_http")
    }
    if profile != "default":
        options["aws_profile"] = profile
    assert_fits(s3._replace(options=options).fit("private", "y", "x", "g").table, make_sales(1))
    with pytest.raises(sw.SlopewiseError, match="nobody"):
        s3._replace(options=options | {"aws_profile": "nobody"}).fit("private", "y", "x")


def test_region_lookup(monkeypatch):
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", {"far": "ap-south-1"}.get)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    keys = dict(aws_access_key_id=KEY, aws_secret_access_key=SECRET)
    assert ObjectStore("s3://far/a", keys).options == keys | {"aws_region": "ap-south-1"}
    for variable, region in dict(AWS_DEFAULT_REGION="eu-west-1", AWS_REGION="eu-west-2").items():
        monkeypatch.setenv(variable, region)
        assert ObjectStore("s3://far/a", keys).options == keys | {"aws_region": region}


def test_options_are_normalized(s3):
    s3.write_object("plain/a.parquet", make_sales(1))
    options = s3.options | dict(aws_access_key_id=f"{KEY}\n", aws_session_token=None)
    assert_fits(s3._replace(options=options).fit("plain", "y", "x", "g").table, make_sales(1))
    assert "aws_session_token" not in ObjectStore(s3.root, options).options
    options["aws_endpoint_url"] = options["aws_endpoint_url"].removeprefix("http://")
    with pytest.raises(sw.SlopewiseError, match="must begin with https://"):
        s3._replace(options=options).fit("plain", "y", "x")


def test_polars_only_options(s3):
    s3.write_object("retried/a.parquet", make_sales(1))
    configured = s3._replace(options=s3.options | {"max_retries": 1, "timeout": "20s"})
    assert_fits(configured.fit("retried", "y", "x", "g").table, make_sales(1))


@pytest.mark.parametrize(
    "url",
    ["{root}/bad", "{root}/none", "{root}none/a", "{keyed}/lake", "{root}/lake?sv=1&sig={key}"],
)
def test_no_secret_in_an_error(cloud, url):
    keyed = cloud.root.replace("://", f"://{KEY}:{SECRET}@")
    url = url.format(root=cloud.root, keyed=keyed, key=KEY)
    with pytest.raises(sw.SlopewiseError) as caught:
        sw.fit(url, "y", "x", storage_options=cloud.options)
    text = "".join(traceback.format_exception(caught.value))
    assert KEY not in text and SECRET not in text
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    "name", ["aws_access_key_id", "azure_storage_sas_key", "google_service_account_key"]
)
def test_a_secret_that_a_reader_quotes_is_redacted(name):
    def fail():
        raise OSError(f"denied to {KEY}")

    with pytest.raises(sw.SlopewiseError, match=r"denied to \*\*\*$"):
        translate_exceptions(fail, "the bucket", {name: KEY})


def test_no_secret_in_what_is_written(cloud, tmp_path, capsys):
    flags = [f"--storage-option={name}={value}" for name, value in cloud.options.items()]
    flags += [f"--state={tmp_path}/s.parquet", f"--report={tmp_path}/r.html"]
    assert main(["fit", f"{cloud.root}/lake", "--y", "y", "--x", "x", "--by", "store", *flags]) == 0
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    everything = b"".join([*written, "".join(capsys.readouterr()).encode()])
    assert len(written) > 2
    assert KEY.encode() not in everything and SECRET.encode() not in everything


def test_an_http_endpoint_needs_an_opt_in(cloud, monkeypatch):
    options = {name: value for name, value in cloud.options.items() if "allow_http" not in name}
    for given in (options, options | {"allow_http": "false"}):
        with pytest.raises(sw.SlopewiseError, match="needs allow_http=true"):
            cloud._replace(options=given).fit("lake", "y", "x")
    provider = dict(s3="AWS", az="AZURE", gs="GOOGLE")[cloud.root[:2]]
    monkeypatch.setenv(f"{provider}_ALLOW_HTTP", "true")
    assert_fits(cloud._replace(options=options).fit("lake2", "y", "x", "g").table, make_sales(3))


@pytest.fixture
def proxy(s3):
    """A loopback proxy to moto, which fails the requests that contain `failing_text`."""
    settings = SimpleNamespace(failing_text=None, status=503, failure_count=0, delay_seconds=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if settings.failing_text and settings.failing_text in unquote(self.path):
                settings.failure_count += 1
                return self.send_error(settings.status)
            upstream = http.client.HTTPConnection(s3.options["aws_endpoint_url"][len("http://") :])
            upstream.request(self.command, self.path, headers=dict(self.headers))
            response = upstream.getresponse()
            body = response.read()
            upstream.close()
            self.send_response_only(response.status)
            for header in response.getheaders():
                self.send_header(*header)
            self.end_headers()
            with suppress(ConnectionError):  # the client timed out
                for start in range(0, len(body), 400):
                    self.wfile.write(body[start : start + 400])
                    time.sleep(settings.delay_seconds if self.path.endswith(".csv") else 0)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = {"aws_endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        settings.cloud = s3._replace(options=s3.options | endpoint)
        yield settings
        server.shutdown()


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize(
    ("path", "log"),
    [("", "_delta_log"), ("k=1", "_delta_log"), ("k=1/a.parquet", "_spark_metadata")],
)
def test_a_failed_log_listing_raises(proxy, status, path, log):
    proxy.cloud.write_object("team/table/k=1/a.parquet", make_sales(1))
    proxy.cloud.options["max_retries"] = 0
    proxy.failing_text, proxy.status = f"team/table/{log}", status
    with pytest.raises(sw.SlopewiseError, match=log):
        proxy.cloud.fit(f"team/table/{path}", "y", "x")


def test_access_to_one_prefix_is_enough(proxy):
    proxy.cloud.write_object("team/table/k=1/a.parquet", make_sales(1))
    proxy.failing_text, proxy.status = "team/_", 403
    assert_fits(proxy.cloud.fit("team/table", "y", "x", "g").table, make_sales(1))
    assert proxy.failure_count > 0


@pytest.mark.parametrize("max_retries", [0, "3"])
def test_max_retries_applies_to_listing(proxy, max_retries):
    proxy.cloud.options["max_retries"] = max_retries
    proxy.failing_text = "_delta_log"
    with pytest.raises(sw.SlopewiseError, match="503"):
        proxy.cloud.fit("any", "y", "x")
    assert proxy.failure_count == int(max_retries) + 1


def test_only_a_stalled_download_times_out(proxy):
    client, _ = ObjectStore(proxy.cloud.root, proxy.cloud.options)._split_url(proxy.cloud.root)
    assert client.client_options.items() >= dict(timeout="1year", read_timeout="30s").items()
    proxy.cloud.write_object("slow/a.csv", make_sales(1).write_csv().encode())
    proxy.delay_seconds = 0.05
    assert_fits(proxy.cloud.fit("slow", "y", "x", "g").table, make_sales(1))
    proxy.delay_seconds = 2
    proxy.cloud.options.update(read_timeout="500ms", max_retries=0)
    with pytest.raises(sw.SlopewiseError, match="cannot read"):
        proxy.cloud.fit("slow", "y", "x")
