"""Redirects, TLS, proxies and credentials, against a server in this process that records what it is sent."""

import base64
import gzip
import json
import logging
import re
import select
import shutil
import socket
import ssl
import subprocess
import threading
import traceback
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec import AbstractFileSystem

import streamds as sds
from streamds.errors import StreamdsError
from streamds.ingest.finding import find_files
from streamds.storage import Denied, Retry, Store, redact
from streamds.storage.redaction import scrub
from streamds.storage.source_files import source_filesystem
from tests.servers.proxy import Rule
from tests.servers.stores import S3_KEY, S3_SECRET
from tests.storage.blocks import CONTENTS, UNRACED, block, expected, read, stocked


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        self.server.clients.add(self.client_address)
        status, headers, body = self.server.answer(self.path) or (200, {}, CONTENTS)
        if body is CONTENTS and self.headers["Range"]:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            status, headers, body = 206, {"Content-Range": f"bytes {first}-{last}/{len(body)}"}, body[first : last + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = self.server.hangs_up

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        self.send_response(200)
        self.end_headers()
        self.relay(int(self.path.rpartition(":")[2]))

    def relay(self, port):
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", port)) as upstream, suppress(OSError):
            other = {self.connection: upstream, upstream: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def log_message(self, *_):
        pass


class SocksHandler(Handler):
    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])  # The ways to log in.
        self.wfile.write(b"\5\0")
        port = int.from_bytes(self.rfile.read(10)[8:])
        self.server.seen.append((f"127.0.0.1:{port}", None))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        self.relay(port)


class Server(ThreadingHTTPServer):
    def shutdown_request(self, request):
        super().shutdown_request(request)
        self.closed.release()


@pytest.fixture
def serve():
    def start(answer=lambda path: None, tls=None, hangs_up=False, handler=Handler):
        server = stack.enter_context(Server(("127.0.0.1", 0), handler))
        server.closed = threading.Semaphore(0)
        server.answer, server.hangs_up, server.seen, server.clients = answer, hangs_up, [], set()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


def read_one_by_one(store):
    assert [read(store, [number])[0] for number in range(3)] == expected(range(3))


@pytest.mark.parametrize(("hangs_up", "connections"), [(False, 1), (True, 3)])
def test_connections_are_kept_and_dropped_ones_are_no_fault(serve, hangs_up, connections):
    server = serve(hangs_up=hangs_up)
    store = Store(server.url, retry=UNRACED)
    for number in range(3):
        assert read(store, [number]) == expected([number])
        assert not hangs_up or server.closed.acquire(timeout=30)
    assert (len(server.clients), store.stats["retries"]) == (connections, 0)


def test_a_signed_url_with_a_login_works_and_is_not_shown(serve):
    server = serve()
    store = Store(server.url.replace("//", "//me:p%40ssword@") + "/my data/?sig=a%2Fb&t=1", retry=UNRACED)
    assert read(store, [1]) == expected([1])
    assert server.seen == [("/my%20data/shard?sig=a%2Fb&t=1", f"Basic {base64.b64encode(b'me:p@ssword').decode()}")]
    assert store.locate("shard") == server.url.replace("//", "//***@") + "/my data/shard?***"
    assert not re.search("ssword|sig", repr(store) + store.url)


def test_a_redirect_is_followed_once_without_credentials_and_renewed_when_it_expires(serve):
    valid = ["/signed?n=1"]
    files = serve(lambda path: None if path in valid else (403, {}, b""))
    origin = serve(lambda path: (302, {"Location": files.url + valid[0]}, b"Moved"))
    store = Store(origin.url, storage_options={"headers": {"Authorization": "Bearer abc"}}, retry=UNRACED)
    read_one_by_one(store)
    assert (origin.seen, files.seen) == ([("/shard", "Bearer abc")], [("/signed?n=1", None)] * 3)
    valid[0] = "/signed?n=2"
    read_one_by_one(store)
    assert len(origin.seen) == 2


@pytest.mark.parametrize(
    ("location", "message"), [("/again", "redirects without end"), ("file:///x", "no web address")]
)
def test_bad_redirects(serve, location, message):
    server = serve(lambda path: (307, {"Location": location}, b""))
    with pytest.raises(StreamdsError, match=message):
        read(Store(server.url, retry=UNRACED), [0])


def test_an_index_cannot_send_credentials_to_another_server(serve):
    home, other = serve(), serve()
    store = Store(home.url, storage_options={"headers": {"Authorization": "Bearer abc"}}, allow_outside=True)
    names = [f"{other.url}/a/shard", f"{home.url}/b/shard"]
    assert list(store.read_ranges([block(0, name) for name in names])) == expected([0, 0])
    assert (other.seen, home.seen) == ([("/a/shard", None)], [("/b/shard", "Bearer abc")])


def test_a_server_that_asks_for_a_pause_gets_it(serve):
    server = serve(lambda path: (429, {"Retry-After": "30"}, b""))
    with pytest.raises(StreamdsError, match="Gave up"):
        read(Store(server.url, retry=Retry(deadline=0.3, backoff=0.001)), [0])
    assert len(server.seen) <= 1


@pytest.fixture
def tls(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=tests -addext"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


def test_certificates_are_verified(serve, tls, tmp_path, monkeypatch):
    server = serve(tls=tls)
    with pytest.raises(StreamdsError, match="certificate verify failed"):
        read(Store(server.url, retry=UNRACED), [0])
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
    read_one_by_one(Store(server.url, retry=UNRACED))
    assert len(server.clients) == 1


@pytest.fixture
def set_proxy(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch.setenv


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_the_environments_proxy_is_used(serve, set_proxy, variable):
    server, exempt, proxy = serve(), serve(), serve(lambda path: (200, {}, b'{"id": 1}') if "jsonl" in path else None)
    set_proxy(variable, proxy.url)
    set_proxy("no_proxy", exempt.url.removeprefix("http://"))
    assert read(Store(server.url, retry=UNRACED), [0]) == read(Store(exempt.url, retry=UNRACED), [0]) == expected([0])
    assert proxy.seen == [(f"{server.url}/shard", None)]
    assert list(sds.open(f"{server.url}/rows.jsonl")) == [{"id": 1}]
    assert not server.seen


def test_a_glob_follows_index_pages_through_the_proxy(serve, set_proxy, tmp_path):
    pages = {
        "/d/": '<a href="../">up</a> <a href="?sort=1">x</a> <a href="a%20b/">x</a> <a href="/d/1.jsonl">x</a>',
        "/d/a%20b/": "<a href='2.jsonl'>x</a> <a href='2.txt'>x</a> <a href='/elsewhere/3.jsonl'>x</a>",
        "/d/a%20b/2.txt": "note",
        "/d/1.jsonl": '{"id": 1}',
        "/d/a%20b/2.jsonl": '{"id": 2}',
    }

    def answer(url):
        page = pages.get(url.removeprefix(server.url))
        return (200, {}, page.encode()) if page else (404, {}, b"")

    server, proxy = serve(), serve(answer)
    set_proxy("http_proxy", proxy.url)
    assert list(sds.open(f"{server.url}/d/*.jsonl")) == [{"id": 1}]
    assert list(sds.open(f"{server.url}/d/a b/*.jsonl")) == [{"id": 2}]
    assert list(sds.convert(f"{server.url}/d/**/*.jsonl", tmp_path / "out")) == [{"id": 1}, {"id": 2}]
    # An index page tells no sizes, so each file of a folder that matches must be asked for its own.
    assert [file.size for file in find_files([f"{server.url}/d/a*"], lambda _: None).files] == [9, 4]
    assert not server.seen


def test_the_host_of_a_url_is_kept_where_its_filesystem_drops_it(serve, tmp_path):
    """As those of Azure, SFTP and HDFS do. This one takes its server from the URL, and its paths have none."""

    class Hosted(AbstractFileSystem):
        protocol = "hosted"
        _get_kwargs_from_urls = staticmethod(lambda url: {"host": urlsplit(url).netloc})
        _strip_protocol = classmethod(lambda _, url: urlsplit(url).path)

        def ls(self, path, detail=True, **_):
            files = [{"name": "/data/rows.jsonl", "type": "file", "size": len(LINES)}]
            return {"": [{"name": "/data", "type": "directory", "size": 0}], "/data": files}.get(path.rstrip("/"), [])

        def cat_file(self, path, start=None, end=None, **_):
            assert self.storage_options["host"] == host
            return bytes(Store(server.url).read(path.lstrip("/"), limit=len(LINES))[start:end])

    server = serve(lambda path: (200, {}, LINES) if path == "/data/rows.jsonl" else (404, {}, b""))
    host = server.url.removeprefix("http://")
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    assert list(sds.open(f"hosted://{host}/data/*.jsonl")) == ROWS
    assert list(sds.convert(f"hosted://{host}/data", tmp_path / "out", workers=1)) == ROWS


def test_an_azure_url_keeps_its_account():
    pytest.importorskip("adlfs")
    url = "abfss://box@account.dfs.core.windows.net/data"
    files, path = source_filesystem(url, {"anon": True})  # This makes no request.
    assert files.unstrip_protocol(f"{path}/a.parquet") == f"{url}/a.parquet"


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_tls_passes_through_any_kind_of_proxy(serve, set_proxy, tls, tmp_path, monkeypatch, scheme):
    server = serve(tls=tls)
    proxy = serve(tls=tls if scheme == "https" else None, handler=SocksHandler if scheme == "socks5" else Handler)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
    set_proxy("ALL_PROXY", f"{scheme}://me:p%40ss@127.0.0.1:{proxy.server_port}")
    read_one_by_one(Store(server.url, retry=UNRACED))
    login = None if scheme == "socks5" else f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert proxy.seen == [(server.url.removeprefix("https://"), login)]


ROWS = [{"id": number} for number in range(20_000)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


class EncodingHandler(Handler):
    """Serves a file that was stored with Content-Encoding: gzip, also as Google's JSON interface does."""

    stored = gzip.compress(LINES)

    def do_GET(self):
        name = re.search(r"rows\.jsonl(\.gz)?(\?|$)", self.path)
        status, headers, body = 200, {"Content-Encoding": "gzip", "Content-Length": len(self.stored)}, self.stored
        if self.path.startswith("/storage/v1") and "alt=media" not in self.path:
            about = {"name": name and name[0].rstrip("?"), "size": len(body), "contentEncoding": "gzip"}
            is_listing = "/o?" in self.path
            status, body = 200 if name or is_listing else 404, json.dumps({} if is_listing else about).encode()
            headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        elif not name:
            status, headers, body = 404, {"Content-Length": 0}, b""
        elif "decoded" in self.path:  # With no size, and no regard for a range.
            headers, body, self.close_connection = {"Connection": "close"}, LINES, True
        elif asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
            span = f"bytes {asked[1]}-{int(asked[1]) + len(body) - 1}/{len(self.stored)}"
            headers |= {"Content-Range": span, "Content-Length": len(body)}
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("{}/rows.jsonl", {}),
        ("{}/rows.jsonl.gz", {}),
        ("{}/decoded/rows.jsonl", {}),
        ("{}/rows.jsonl", {"client_kwargs": {}}),
        ("gs://lab/rows.jsonl", {"token": "anon"}),
    ],
)
def test_a_file_with_a_content_encoding_is_read_whole(serve, tmp_path, url, options):
    server = serve(handler=EncodingHandler)
    if url.startswith("gs"):
        pytest.importorskip("gcsfs")
        options = options | {"endpoint_url": server.url}
    assert list(sds.open(url.format(server.url), storage_options=options)) == ROWS
    assert list(sds.convert(url.format(server.url), tmp_path, storage_options=options)) == ROWS


def test_a_named_file_opens_for_someone_who_may_not_list_its_bucket(s3):
    Store(s3.home, storage_options=s3.home_options).write("rows.jsonl", LINES)
    s3.proxy.set(rules=[Rule("403", r"^(?!(GET|HEAD) \S*/rows\.jsonl[? ])", times=None)])
    assert list(sds.open(f"{s3.url}/rows.jsonl", storage_options=s3.options, retry=UNRACED)) == ROWS
    with pytest.raises(Denied, match=r"streamds\.json"):
        sds.open(f"{s3.url}/converted", storage_options=s3.options, retry=UNRACED)


def test_a_bucket_in_another_region(serve, running_s3):
    def answer(path):
        refusal = b"<Error><Code>AuthorizationQueryParametersError</Code><Region>eu-west-1</Region></Error>"
        return None if "eu-west-1" in path else (400, {}, refusal)

    server = serve(answer)
    read_one_by_one(Store("s3://lab/data", storage_options=running_s3[0].behind(server.url), retry=UNRACED))
    assert ["X-Amz-Signature" in path for path, _ in server.seen] == [True] * 4


def test_a_listing_and_a_deletion_say_who_pays(s3):
    store = stocked(s3._replace(options=s3.options | {"requester_pays": True}))
    s3.proxy.set(rules=[Rule("403", r"(?is)^(?!.*x-amz-request-payer: requester)", times=None)])
    store.delete([entry.name for entry in store.list()])
    assert [each.fault for each in s3.proxy.log()] == [None, None]


@pytest.mark.parametrize("options", [{}, {"client_kwargs": {}}], ids=["plain", "through-fsspec"])
def test_errors_and_logs_hold_no_signature(web, options, caplog):
    url = web.url.replace("//", "//me:hunter22@") + "?signature=opensesame"
    store = stocked(web._replace(url=url, options=options))
    web.proxy.set(rules=[Rule("403", times=None, skip=1)])
    caplog.set_level(logging.DEBUG, "urllib3")
    with caplog.at_level(logging.DEBUG, "streamds"), pytest.raises(Denied) as caught:
        read(store, [0, 2])
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    assert not re.search("hunter22|opensesame", "".join(traceback.format_exception(caught.value)) + caplog.text)


def test_errors_hold_no_keys(s3, running_s3):
    if running_s3[0].server == "moto":
        pytest.skip("moto accepts any key")
    stocked(s3)
    store = Store(s3.url, storage_options=s3.options | {"secret": S3_SECRET + "!"}, retry=UNRACED)
    with pytest.raises(Denied, match="signature") as caught:
        read(store, [0])
    shown = "".join(traceback.format_exception(caught.value)) + repr(store)
    assert not re.search(f"{S3_KEY}|{S3_SECRET}|X-Amz", shown)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see 'https://h/a?sig=1&b=2' now", "see 'https://h/a?***' now"),
        ("https://token@h/a?opaque", "https://***@h/a?***"),
        ("sftp://me:p@ss@h/a", "sftp://***@h/a"),
        ("zip://a.txt::https://h/a.zip?sig=1", "zip://a.txt::https://h/a.zip?***"),
        ("az://lab/a?sv=1&sig=2", "az://lab/a?***"),
        ("s3://lab/part-?.jsonl", "s3://lab/part-?.jsonl"),
        ("abfs://lab@account.dfs.core.windows.net/a", "abfs://lab@account.dfs.core.windows.net/a"),
        ("hf://datasets/lab/reviews@v1", "hf://datasets/lab/reviews@v1"),
    ],
)
def test_redact(text, shown):
    assert redact(text) == redact(redact(text)) == shown


def test_scrub_blanks_credentials_outside_urls():
    options = {"headers": {"X-Api": "Bearer abcdef"}, "connection_string": "A=b;AccountKey=c2VjcmV0==", "token": "anon"}
    text = "bad abcdef, c2VjcmV0, /a?sig=x%2Fyz123 or x/yz123 for anon"
    assert scrub(text, "https://h/a?sig=x%2Fyz123", options) == "bad ***, ***, /a?*** or *** for anon"
