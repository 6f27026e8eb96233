"""Downloads, against a server on the loopback address."""

import errno
import http.client
import itertools
import shutil
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from ogb_files import write_ogb

from magna_scale import GraphDataModule
from magna_scale.cli import main
from magna_scale.errors import InputError
from magna_scale.readers import ogb, planetoid


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        server.requests.append(asked)
        body = server.files.get(self.path)
        start = int(asked[6:-1]) if asked and server.ranges else 0
        if body is None or start >= len(body):
            self.send_error(404 if body is None else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        self.wfile.write(body[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a tiny arxiv.zip, breaking off after each count of bytes in ``cuts``."""
    folder, _ = write_ogb(tmp_path / "origin")
    archive = shutil.make_archive(tmp_path / "origin/arxiv", "zip", folder.parent, folder.rename("origin/arxiv").name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cuts = {"/arxiv.zip": Path(archive).read_bytes()}, [], []
        server.ranges, server.url = True, f"http://127.0.0.1:{server.server_port}"
        facts = {**ogb.metadata("ogbn-arxiv"), "url": f"{server.url}/arxiv.zip"}
        monkeypatch.setattr(ogb, "metadata", lambda _: facts)
        monkeypatch.setattr(planetoid, "URL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def unplug(server):
    server.shutdown()
    server.server_close()


def load():
    return GraphDataModule("ogbn-arxiv").num_features


def test_download_alone_then_convert_offline(server, capsys):
    assert main(["prepare", "--data.dataset", "ogbn-arxiv", "--download_only"]) == 0
    assert "arxiv.zip: 100%" in capsys.readouterr().err
    assert [path.name for path in Path("data").iterdir()] == ["ogbn_arxiv"]
    assert not Path("stores").exists()
    unplug(server)
    assert main(["prepare", "--data.dataset", "ogbn-arxiv"]) == 0
    assert "120 nodes (60 train, 29 valid, 31 test)" in capsys.readouterr().out


@pytest.mark.parametrize("ranges", [True, False])
def test_a_transfer_that_breaks_off_is_continued(server, ranges):
    server.cuts, server.ranges = [1000, 500], ranges
    assert load() == 6
    assert server.requests == [None, "bytes=1000-", "bytes=1500-" if ranges else "bytes=500-"]


@pytest.mark.parametrize("error", [ssl.SSLError("bad record mac"), OSError(errno.EHOSTUNREACH, "No route to host")])
def test_any_error_of_the_connection_is_tried_again(server, monkeypatch, error):
    read, calls = http.client.HTTPResponse.read1, itertools.count()

    def failing_once(response, size):
        if next(calls) == 1:
            raise error
        return read(response, 1000)

    monkeypatch.setattr(http.client.HTTPResponse, "read1", failing_once)
    assert load() == 6
    assert len(server.requests) == 2


def test_a_later_command_continues_where_one_gave_up(server):
    server.cuts = [1000, 0, 0, 0]
    with pytest.raises(InputError, match="broke off at 1000 of"):
        load()
    assert [path.name for path in Path("data").iterdir()] == ["arxiv.zip.part"]
    assert load() == 6
    assert server.requests[-1] == "bytes=1000-"


@pytest.mark.parametrize("size", [1000, 10**6])
def test_a_stale_part_file_does_not_stick(server, size):
    Path("data").mkdir()
    Path("data/arxiv.zip.part").write_bytes(b"x" * size)
    if size == 1000:  # it is continued, and only the archive's checks can tell
        with pytest.raises(InputError, match="truncated or damaged"):
            load()
        assert not list(Path("data").iterdir())
    assert load() == 6


def test_without_a_network_the_message_says_what_to_put_where(server, tmp_path):
    unplug(server)
    with pytest.raises(InputError, match=f"Fetch {server.url}/arxiv.zip .* save it as {tmp_path}/data/arxiv.zip"):
        load()
    archive = tmp_path / "data/arxiv.zip"
    archive.write_bytes(server.files["/arxiv.zip"][:-100])
    with pytest.raises(InputError, match=r"arxiv.zip is truncated or damaged"):
        load()
    assert archive.exists()  # the user's file is theirs
    archive.write_bytes(server.files["/arxiv.zip"])
    assert load() == 6
    assert archive.exists()


def test_a_folder_that_exists_is_used_and_an_empty_one_is_not(server, tmp_path):
    write_ogb(tmp_path / "mine")
    assert GraphDataModule("ogbn-arxiv", root="mine").num_features == 6
    assert server.requests == []
    Path("data/ogbn_arxiv/raw").mkdir(parents=True)
    assert load() == 6


def test_planetoid_fetches_what_is_missing(server):
    server.files = {f"/ind.cora.{part}": part.encode() * 100 for part in planetoid.PARTS if part != "graph"}
    server.cuts = [10]
    source = GraphDataModule("cora").source
    with pytest.raises(InputError, match=r"Cannot download ind.cora.graph \(Not Found\).* put them in .*Cora/raw"):
        source.download()
    server.files["/ind.cora.graph"], server.requests = b"graph" * 100, []
    source.download()
    assert len(server.requests) == 2
    assert {f"/{path.name}": path.read_bytes() for path in Path("data/Cora/raw").iterdir()} == server.files
