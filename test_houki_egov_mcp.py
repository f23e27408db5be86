"""Every test goes through a tool call, a real process or both, against a loopback e-Gov."""

import ast
import asyncio
import errno
import gzip
import hashlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
import tracemalloc
import unicodedata
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest

import houki_egov_mcp as houki
from fixtures.client import Client, environment
from fixtures.egov import TOO_EARLY, Egov, Reply, content_of, encode, error
from fixtures.laws import UPDATED, Law, Text, appendix, article, figure, main_provision, sample_laws
from fixtures.proxy import CREDENTIALS, Proxy

MODULE = Path(houki.__file__)
FIXTURES = Path(__file__).parent / "fixtures"
SERVER = [sys.executable, str(MODULE)]
MIB = 1024 * 1024

CIVIL_CODE = "129AC0000000089"
CIVIL_NOW = "129AC0000000089_20260624_508AC0000000045"
FLAG_LAW = "国旗及び国歌に関する法律"
FLAG_NOW = "411AC0000000127_19990813_000000000000000"
ASBESTOS = "石綿障害予防規則"
TRIAL_NOW = "LID1_20240401_Y"

each = pytest.mark.parametrize
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, links or limits")

# ==== Helpers =====================================================================================


class Tools:
    """Calls the tools in this process, with short retry pauses, and returns their JSON."""

    def __init__(self, environ, runner):
        self.environ, self.runner = environ, runner
        self.configure()

    def configure(self, pauses=(0.001,) * 3, **variables):
        """Start afresh, with these variables changed."""
        self.environ = self.environ | variables
        settings = houki.read_settings(self.environ, default_timeout=20)
        self.source = houki.Egov(replace(settings, retry_pauses=pauses))

    async def ask(self, tool, **arguments):
        result = await houki.call_tool(self.source, tool, arguments, lambda size, total: None)
        return json.loads(houki.to_json(result))

    def call(self, tool, **arguments):
        return self.runner.run(self.ask(tool, **arguments))

    def together(self, *calls):
        async def gather():
            return await asyncio.gather(*calls)

        return self.runner.run(gather())

    def text(self, law_name="民法", file_type="xml", **more):
        return self.call("get_law_file", law_name=law_name, file_type=file_type, **more)

    def attachment(self, law_name="テスト法", **more):
        return self.call("get_attachment", law_name=law_name, **more)

    def listing(self, law_name="テスト法", **more):
        return self.call("list_attachments", law_name=law_name, **more)

    def go_offline(self, **variables):
        self.configure(HOUKI_EGOV_OFFLINE="1", **variables)


@pytest.fixture
def egov():
    with Egov(sample_laws()) as server:
        yield server


@pytest.fixture
def files(tmp_path):
    return tmp_path / "files"


@pytest.fixture
def env(egov, files):
    return environment(egov.base_url, files)


@pytest.fixture
def tools(egov, files, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with asyncio.Runner() as runner:
        yield Tools(
            {"HOUKI_EGOV_BASE_URL": egov.base_url, "HOUKI_EGOV_FILES_DIR": str(files)}, runner
        )


@pytest.fixture
def server(env):
    with Client(SERVER, env) as client:
        yield client


@pytest.fixture(params=["get_law_file", "get_attachment"])
def either(request, tools):
    """Calls one of the two specified tools, for the items that they share."""
    base = {"file_type": "xml"} if request.param == "get_law_file" else {"src": "./pict/a.jpg"}

    def call(law_name="テスト法", **more):
        return tools.call(request.param, law_name=law_name, **base, **more)

    call.tool, call.base = request.param, base
    call.endpoint = "/law_file" if request.param == "get_law_file" else "/attachment"
    return call


def command(env, *arguments, program=SERVER):
    """Run the command line, and return its exit status and JSON."""
    done = subprocess.run([*program, *arguments], env=env, capture_output=True, timeout=30)
    return done.returncode, json.loads(done.stdout.decode())


def add_law(egov, body="", listed=(), revision_id="LID9_20200101_Z"):
    text = Text(revision_id, body, list(listed))
    egov.laws["LID9"] = Law("LID9", "令和二年法律第九百九号", "追加法", texts=[text])
    return "追加法"


def actions(result):
    assert all(action["reason"] for action in result["next_actions"])
    return [(action["action"], action.get("example")) for action in result["next_actions"]]


def outcome(result):
    return result.get("code"), result.get("retryable")


def on_disk(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def saved_bytes(result):
    return Path(result["saved"]["path"]).read_bytes()


def receipt_of(result):
    return Path(result["saved"]["path"] + ".receipt.json")


def named(disposition, body=b"ONE"):
    return Reply(200, body, {"Content-Disposition": disposition})


def head(*headers):
    return "\r\n".join(["HTTP/1.1 200 OK", *headers, "", ""]).encode()


def zipped(body):
    return Reply(200, gzip.compress(body, 1), {"Content-Encoding": "gzip"})


def drip(start, piece=b"x"):
    """Return a reply that sends `start`, then a piece every 20 ms for up to 20 s."""
    pieces = (time.sleep(0.02) or piece for _ in range(1000))
    return Reply(raw=itertools.chain([start], pieces))


def wait_until(condition):
    give_up = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.005)


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


# ==== The specification: get_attachment ===========================================================
# A name holds the items that its test proves: ga001 is SPEC-EGOV-GET-ATTACHMENT-001, and lf001 is
# SPEC-EGOV-GET-LAW-FILE-001.


def test_every_specification_item_has_a_test():
    items = {f"ga{n:03}" for n in range(1, 32)} | {f"lf{n:03}" for n in range(1, 24)}
    names = " ".join(name for name in globals() if name.startswith("test_"))
    assert set(re.findall("(?<=_)(?:ga|lf)[0-9]{3}", names)) == items


def test_ga001_without_save_gives_the_url_and_fetches_nothing(tools, egov, files):
    result = tools.attachment(FLAG_LAW, src="./pict/H11HO127-002.jpg", save=False)
    assert re.fullmatch(
        r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", result["meta"].pop("retrieved_at")
    )
    assert "save: true" in result.pop("note")
    assert result == {
        "meta": {
            "law_id": "411AC0000000127",
            "title": FLAG_LAW,
            "law_num": "平成十一年法律第百二十七号",
            "url": "https://laws.e-gov.go.jp/law/411AC0000000127",
            "at": None,
            "law_revision_id": FLAG_NOW,
        },
        "kind": "file",
        "src": "./pict/H11HO127-002.jpg",
        "file_name": "H11HO127-002.jpg",
        "file_type": "jpg",
        "content_type": "image/jpeg",
        "url": f"{egov.base_url}/attachment/{FLAG_NOW}?src=.%2Fpict%2FH11HO127-002.jpg",
        "location": {"tag": "AppdxNote", "title": "別記第二", "related_article": "（第二条関係）"},
        "updated": UPDATED,
    }
    assert tools.attachment(src="b.pdf")["location"] is None
    assert not egov.asked("/attachment") and not files.exists()


@each("src", ["H11HO127-001.jpg", "pict/H11HO127-001.jpg", ".\\pict\\H11HO127-001.jpg"])
def test_ga002_a_file_name_is_enough(tools, src):
    assert tools.attachment(FLAG_LAW, src=src)["src"] == "./pict/H11HO127-001.jpg"


def test_ga003_ga004_saves_under_the_revision(tools, egov, files):
    result = tools.attachment(FLAG_LAW, src="H11HO127-001.jpg", save=True)
    path, body = files / FLAG_NOW / "H11HO127-001.jpg", content_of(FLAG_NOW, result["src"])
    assert result["saved"] == {
        "path": str(path),
        "bytes": len(body),
        "sha256": hashlib.sha256(body).hexdigest(),
        "response_content_type": "image/jpeg",
    }
    assert result["note"] == f"H11HO127-001.jpg（1.3 KB）を {path} に保存しました。"
    assert path.read_bytes() == body
    assert egov.asked("/attachment")[0].query == {"src": "./pict/H11HO127-001.jpg"}


UNSAFE_NAMES = {
    "./pict/H11HO127-001.jpg": "H11HO127-001.jpg",
    "../../etc/passwd": "passwd",
    "..\\..\\x.pdf": "x.pdf",
    "...": "file",
    "a b/c:d.pdf": "c_d.pdf",
    "NUL": "_NUL",
    "com1.tar.pdf": "_com1.tar.pdf",
    "a.pdf.": "a.pdf_",
    "a.pdf.receipt.json": "a.pdf_receipt.json",
    "x" * 296 + ".pdf": "x" * 196 + ".pdf",
}


@each("src, name", [*UNSAFE_NAMES.items(), ("様式ア①.pdf", "様式ア_.pdf")])
def test_ga005_saved_names_keep_no_directory(tools, egov, files, src, name):
    law = add_law(egov, figure(src), revision_id="../up_20200101_Z")
    result = tools.attachment(law, src=src, save=True)
    assert result["saved"]["path"] == str(files / "up_20200101_Z" / name)
    assert "/attachment/..%2Fup_20200101_Z?" in result["url"]


def test_ga006_a_saved_pdf_suggests_read_text(tools):
    result = tools.attachment(src="b.pdf", save=True)
    assert result["content_type"] == "application/pdf"
    assert actions(result) == [("pdf-reader-mcp:read_text", {"path": result["saved"]["path"]})]


@each("src", [{}, {"src": ""}, {"src": " "}, {"src": "　\t\n"}])
def test_ga007_ga025_no_src_means_the_zip(tools, egov, files, src):
    result = tools.attachment(**src, save=True)
    assert (result["kind"], result["src"], result["location"]) == ("zip", None, None)
    assert (result["file_name"], result["content_type"]) == (f"{TRIAL_NOW}.zip", "application/zip")
    assert result["saved"]["path"] == str(files / TRIAL_NOW / f"{TRIAL_NOW}.zip")
    assert egov.asked("/attachment")[0].query == {}


def test_ga025_src_is_trimmed(tools):
    assert tools.attachment(FLAG_LAW, src=" H11HO127-001.jpg ")["src"] == "./pict/H11HO127-001.jpg"


@each("count", [10, 11])
def test_ga008_an_unlisted_src_gets_up_to_ten_candidates(tools, egov, count):
    sources = [f"./pict/{n}.jpg" for n in range(count)]
    result = tools.attachment(add_law(egov, listed=sources), src="zz.jpg", save=True)
    assert result["code"] == "ATTACHMENT_NOT_FOUND"
    assert re.findall(r"\./pict/\d+\.jpg", result["hint"]) == sources[:10]
    assert result["hint"].endswith("…") == (count > 10)
    assert not egov.asked("/attachment")


@each("save", [False, True])
def test_ga009_ga017_a_law_without_attachments(tools, egov, save):
    result = tools.attachment("民法", at="2021-04-01", save=save)
    assert result["code"] == "ATTACHMENT_NOT_FOUND"
    assert (
        result["hint"]
        == "attached_files_info が空で、本文に Fig 要素もありません。"
        "別の時点（at）の履歴には付いていることがあります"
    )
    assert actions(result) == [("get_law_revisions", {"law_name": "民法"})]
    assert not egov.asked("/attachment")


@each("status, form", [(400, "json"), (404, "json"), (400, "xml")])
def test_ga010_a_listed_file_that_egov_lacks(tools, egov, status, form):
    egov.script("/attachment", reply := error(status, "404003", form=form))
    result = tools.attachment(src="a.jpg", save=True)
    assert result["code"] == "ATTACHMENT_NOT_FOUND"
    assert (result["detail"]["status"], result["detail"]["cause"]) == (status, reply.body.decode())


def test_ga011_an_unsaved_pdf_suggests_read_url(tools, egov):
    for name in ("b.pdf", "body-only.pdf"):
        url = f"{egov.base_url}/attachment/{TRIAL_NOW}?src=.%2Fpict%2F{name}"
        assert actions(tools.attachment(src=name)) == [("pdf-reader-mcp:read_url", {"url": url})]
    assert "next_actions" not in tools.attachment(src="a.jpg") | tools.attachment()


def test_ga012_the_note_for_an_unsaved_zip(tools):
    assert (
        tools.attachment()["note"]
        == "添付ファイル 3 件をまとめた zip の URL です。"
        "ファイルをディスクに置くには save: true を付けてください。"
    )


def test_ga013_the_note_for_an_unsaved_file(tools, files):
    assert (
        tools.attachment(src="./pict/a.jpg")["note"]
        == "a.jpg の URL です。認証なしで開けます。"
        f"ファイルをディスクに置くには save: true を付けてください（{files} 以下に保存します）。"
    )


def test_ga014_at_chooses_the_revision(tools, egov, files):
    result = tools.attachment(src="a.jpg", at="2019-04-01", save=True)
    assert result["meta"]["law_revision_id"] == "LID1_20190401_X"
    assert result["meta"]["at"] == "2019-04-01"
    assert result["url"] == f"{egov.base_url}/attachment/LID1_20190401_X?src=.%2Fpict%2Fa.jpg"
    assert result["saved"]["path"] == str(files / "LID1_20190401_X" / "a.jpg")
    assert tools.attachment(src="a.jpg")["meta"]["law_revision_id"] == TRIAL_NOW


@each("at", [{}, {"at": "2019-04-01"}])
def test_ga015_the_suggested_list_keeps_at(tools, at):
    result = tools.attachment(src="./pict/zz.jpg", **at)
    assert actions(result) == [("list_attachments", {"law_name": "テスト法"} | at)]


@each(
    "status, body, has_cause",
    [
        (400, '{"code":"400039","message":"m"}', True),
        (404, "Not Found", True),
        (404, '{"code":"404004","message":"m"}', True),
        (403, "Forbidden", False),
    ],
)
def test_ga018_other_client_errors(tools, egov, status, body, has_cause):
    egov.script("/attachment", Reply(status, body.encode()))
    result = tools.attachment(src="a.jpg", save=True)
    url = f"{egov.base_url}/attachment/{TRIAL_NOW}?src=.%2Fpict%2Fa.jpg"
    assert outcome(result) == ("SOURCE_API_ERROR", False)
    assert result["detail"] == {"status": status, "url": url} | (
        {"cause": body} if has_cause else {}
    )


def test_ga022_updated_comes_from_the_list(tools):
    assert tools.attachment(src="a.jpg")["updated"] == UPDATED
    assert tools.attachment(src="a.jpg", save=True)["updated"] == UPDATED
    assert "updated" not in tools.attachment(src="body-only.pdf") | tools.attachment()


@each("count, more", [(2, {}), (11, {"at": "2024-04-01", "save": True})])
def test_ga029_a_shared_file_name_chooses_nothing(tools, egov, count, more):
    sources = [f"./pict/{n}/H11HO127-001.jpg" for n in range(count)]
    law = add_law(egov, listed=sources)
    result = tools.attachment(law, src="H11HO127-001.jpg", **more)
    assert (*outcome(result), result["tool"]) == ("INVALID_ARGUMENT", False, "get_attachment")
    assert (
        result["error"]
        == f'ファイル名 "H11HO127-001.jpg" の添付ファイルが {count} 件あります。'
        "src を一覧の形で指定してください"
    )
    assert result["hint"] == ", ".join(sources[:10]) + (" …" if count > 10 else "")
    issue = {"path": "src", "message": "同じファイル名の添付ファイルが複数あります"}
    assert result["detail"] == {"issues": [issue]}
    examples = [{"law_name": law, "src": src} | more for src in sources[:10]]
    assert actions(result) == [("get_attachment", example) for example in examples]
    assert result["next_actions"][0]["reason"] == "この src を指定して取れます"
    assert not egov.asked("/attachment")
    assert tools.attachment(law, src=sources[1])["src"] == sources[1]


def test_ga031_client_errors_on_the_law_text(tools, egov):
    for name in ("民法", "民"):  # the search refuses the first, /law_data the second
        result = tools.attachment(name, src="./pict/a.jpg", at="2000-01-01")
        assert (result["code"], result["tool"]) == ("INVALID_ARGUMENT", "get_attachment")
        assert result["detail"]["issues"][0]["path"] == "at" and TOO_EARLY in result["hint"]
    assert outcome(tools.attachment("消法")) == ("LAW_NOT_FOUND", False)
    egov.script("/law_data", error(400, "400004"))
    assert outcome(tools.attachment()) == ("SOURCE_API_ERROR", False)


# ==== The specification: get_law_file =============================================================


def test_lf001_without_save_gives_the_url(tools, egov):
    result = tools.text("民法", "docx")
    del result["note"], result["meta"]["retrieved_at"]
    assert result == {
        "meta": {
            "law_id": CIVIL_CODE,
            "title": "民法",
            "law_num": "明治二十九年法律第八十九号",
            "url": f"https://laws.e-gov.go.jp/law/{CIVIL_CODE}",
            "at": None,
        },
        "file_type": "docx",
        "content_type": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
        "url": f"{egov.base_url}/law_file/docx/{CIVIL_CODE}",
    }
    assert tools.text(save=True)["meta"].keys() == tools.text()["meta"].keys()
    assert houki.read_settings({}, 1).base_url == "https://laws.e-gov.go.jp/api/2"


def test_lf002_lf008_at_becomes_asof_and_only_the_name_is_looked_up(tools, egov):
    result = tools.text("民法", "html", at="2020-04-01")
    assert result["url"] == f"{egov.base_url}/law_file/html/{CIVIL_CODE}?asof=2020-04-01"
    assert result["meta"]["at"] == "2020-04-01"
    asked = [(each.path, each.query["law_title"], each.query["asof"]) for each in egov.requests]
    assert asked == [("/laws", "民法", "2020-04-01")]


@each(
    "disposition, file_name, revision_id, path",
    [
        (
            f'attachment; filename="{CIVIL_NOW}.xml"',
            f"{CIVIL_NOW}.xml",
            CIVIL_NOW,
            f"{CIVIL_NOW}.xml",
        ),
        ('attachment; filename="a.xml"', "a.xml", "a", "a.xml"),
        ("attachment; filename=a-1.xml", "a-1.xml", None, "a-1.xml"),
        ("attachment; filename*=UTF-8''a%20b.pdf", "a b.pdf", None, "a_b.pdf"),
        ("attachment; filename*=UTF-8''%E6%B0%91%E6%B3%95.xml", "民法.xml", None, "民法.xml"),
        ("attachment; filename=\"a.xml\"; filename*=UTF-8''b%20c.xml", "b c.xml", None, "b_c.xml"),
        ("attachment; filename*=UTF-8''b%20c.xml; filename=\"a.xml\"", "b c.xml", None, "b_c.xml"),
        ("attachment; filename*=UTF-8''a; filename*0=b", None, None, f"{CIVIL_CODE}.xml"),
        ("inline", None, None, f"{CIVIL_CODE}.xml"),
        (None, None, None, f"{CIVIL_CODE}.xml"),
    ],
)
def test_lf003_lf004_the_reply_names_the_file(
    tools, egov, files, disposition, file_name, revision_id, path
):
    egov.script("/law_file", named(disposition) if disposition else Reply(200, b"ONE"))
    result = tools.text(save=True)
    assert result["saved"] == {
        "path": str(files / (revision_id or CIVIL_CODE) / path),
        "bytes": 3,
        "sha256": hashlib.sha256(b"ONE").hexdigest(),
        "file_name": file_name,
        "law_revision_id": revision_id,
    }
    assert result["note"].startswith(f"{file_name or path}（3 B）")
    assert saved_bytes(result) == b"ONE"


@each("sent, name", UNSAFE_NAMES.items())
def test_lf005_saved_names_keep_no_directory(tools, egov, files, sent, name):
    egov.script("/law_file", named(f'attachment; filename="{sent}"'))
    path = Path(tools.text(save=True)["saved"]["path"])
    assert (path.parent.parent, path.name) == (files, name)


@each("save", [False, True])
def test_lf006_lf009_only_xml_and_json_suggest_get_law(tools, save):
    results = {kind: tools.text("民法", kind, save=save) for kind in houki.TEXT_TYPES}
    for kind in ("xml", "json"):
        assert actions(results[kind]) == [("get_law", {"law_name": "民法", "article": "1"})]
    assert "next_actions" not in results["html"] | results["rtf"] | results["docx"]
    types = [results[kind]["content_type"] for kind in ("xml", "json", "html", "rtf")]
    assert types == ["application/xml", "application/json", "text/html", "application/rtf"]


@each("law_name", ["民法", "所基通", "無い法"])
def test_lf007_lf013_file_type_is_checked_first(tools, egov, law_name):
    result = tools.text(law_name, "txt")
    assert result["code"] == "INVALID_ARGUMENT" and not egov.requests
    assert all(kind in result["hint"] for kind in ("xml", "json", "html", "rtf", "docx"))


@each("at, day", [({}, "現時点で"), ({"at": "2020-04-01"}, "時点 2020-04-01 以前で")])
def test_lf010_the_note_without_save(tools, files, at, day):
    assert (
        tools.text(**at)["note"]
        == f"民法 の本文を xml で取る URL です。認証なしで開けます（{day}最新の履歴）。"
        f"ファイルをディスクに置くには save: true を付けてください（{files} 以下に保存します）。"
    )


@each("size, shown", [(3, "3 B"), (1023, "1023 B"), (1024, "1.0 KB"), (MIB, "1.0 MB")])
def test_lf011_the_note_after_saving(tools, egov, files, size, shown):
    name = f"{CIVIL_NOW}.docx"
    egov.script("/law_file", named(f'attachment; filename="{name}"', b"x" * size))
    note = tools.text("民法", "docx", save=True)["note"]
    assert note == f"{name}（{shown}）を {files / CIVIL_NOW / name} に保存しました。"


@each("form", ["json", "xml"])
def test_lf014_egov_codes_on_the_download(tools, egov, form):
    url, search = f"{egov.base_url}/law_file/xml/{CIVIL_CODE}", ("search_law", {"keyword": "民"})
    absent, early = error(404, "404004", form=form), error(400, "400044", TOO_EARLY, form)
    egov.script("/law_file", absent, absent, early, error(400, "400042", form=form))

    result = tools.text("民", at="2018-01-01", save=True)
    assert outcome(result) == ("LAW_NOT_FOUND", False)
    assert result["error"] == "民法 は 2018-01-01 の時点の e-Gov に収録されていません"
    assert result["detail"] == {"status": 404, "url": f"{url}?asof=2018-01-01", "cause": "404004"}
    assert actions(result) == [("get_law_revisions", {"law_name": "民"}), search]

    result = tools.text("民", save=True)
    assert result["error"] == f"e-Gov に law_id {CIVIL_CODE} の法令がありません"
    assert actions(result) == [search]

    result = tools.text("民", at="2000-01-01", save=True)
    assert (*outcome(result), result["tool"]) == ("INVALID_ARGUMENT", False, "get_law_file")
    assert TOO_EARLY in result["hint"]
    assert result["detail"] == {
        "issues": [{"path": "at", "message": "e-Gov が受け付ける時点の範囲の外です"}],
        "status": 400,
        "url": f"{url}?asof=2000-01-01",
        "cause": "400044",
    }

    assert outcome(tools.text("民", save=True)) == ("SOURCE_API_ERROR", False)


# ==== The specification: items that both tools share ==============================================


def test_ga016_lf012_tax_circulars_and_unknown_names(either, egov):
    for name in ("所基通", "所得税基本通達", "電帳法取通　"):
        result = either(name, save=True)
        assert result["code"] == "OUT_OF_SCOPE" and not egov.requests
        assert actions(result) == [("delegate_to_mcp", {"mcp": "houki-nta"})]
    result = either("無い法", save=True)
    assert outcome(result) == ("LAW_NOT_FOUND", False) and "法令 ID" in result["hint"]
    suggested = [
        ("resolve_abbreviation", {"abbr": "無い法"}),
        ("search_law", {"keyword": "無い法"}),
    ]
    assert actions(result) == suggested
    assert [request.path for request in egov.requests] == ["/laws"]


@each(
    "status, expected, requests",
    [
        (429, ("SOURCE_RATE_LIMITED", True), 4),
        (500, ("SOURCE_API_ERROR", True), 4),
        (502, ("SOURCE_API_ERROR", True), 4),
        (400, ("SOURCE_API_ERROR", False), 1),
        (403, ("SOURCE_API_ERROR", False), 1),
    ],
)
def test_ga019_lf014_lf015_failed_downloads(either, egov, status, expected, requests):
    egov.script(either.endpoint, *[Reply(status)] * 4)
    result = either(at="2024-04-01", save=True)
    assert outcome(result) == expected and len(egov.asked(either.endpoint)) == requests
    assert result["detail"]["status"] == status
    assert result["detail"]["url"] == either(at="2024-04-01")["url"]


def test_ga019_lf015_a_retry_can_succeed(either, egov):
    egov.script(either.endpoint, Reply(500), Reply(raw=[]), Reply(429), Reply(200, b"ONE"))
    assert saved_bytes(either(save=True)) == b"ONE"


def test_ga019_lf014_lf015_a_timeout_is_not_retried(either, tools, egov):
    tools.configure(HOUKI_EGOV_TIMEOUT="0.4")
    egov.script(either.endpoint, Reply(delay=5))
    result = either(save=True)
    assert outcome(result) == ("SOURCE_TIMEOUT", True) and len(egov.asked(either.endpoint)) == 1
    assert result["detail"] == {"url": either()["url"]}


def test_ga020_lf016_the_default_directory(either, tools, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    for cache, expected in [(str(tmp_path / "xdg"), "xdg"), ("", "home/.cache")]:
        tools.configure(HOUKI_EGOV_FILES_DIR="", XDG_CACHE_HOME=cache)
        directory = tmp_path / expected / "houki-egov-mcp" / "files"
        assert Path(either(save=True)["saved"]["path"]).parent == directory / TRIAL_NOW
        assert f"（{directory} 以下に保存します）" in either()["note"]


def test_ga021_lf017_saving_again_overwrites(either, egov):
    header = f'attachment; filename="{TRIAL_NOW}.xml"'
    egov.script(either.endpoint, named(header, b"ONE"), named(header, b"TWO!"))
    first, second = either(save=True), either(save=True)
    assert first["saved"]["path"] == second["saved"]["path"]
    assert (second["saved"]["bytes"], saved_bytes(second)) == (4, b"TWO!")


@each("name", ["", " ", "　", " \n", "\t", "\u200b"])
def test_ga023_lf018_a_blank_name(either, egov, name):
    result = either(name)
    message = "空白だけは指定できません" if name else "空文字は指定できません"
    assert (result["code"], result["tool"]) == ("INVALID_ARGUMENT", either.tool)
    assert result["detail"]["issues"] == [{"path": "law_name", "message": message}]
    assert not name or (result["error"] == "law_name が空です" and "略称" in result["hint"])
    assert not egov.requests


@each(
    "at", ["2024/04/01", "20240401", "2024-4-1", "2024-04-01\n", "２０２４-04-01", "", "2026-02-30"]
)
def test_ga024_lf019_a_bad_day(either, egov, at):
    result = either(at=at)
    message = "暦に無い日付です" if at == "2026-02-30" else "YYYY-MM-DD の形で指定してください"
    assert (result["code"], result["tool"]) == ("INVALID_ARGUMENT", either.tool)
    assert result["detail"]["issues"] == [{"path": "at", "message": message}]
    assert not egov.requests


def test_ga026_lf020_a_failed_search_is_never_not_found(either, tools, egov):
    egov.script("/laws", *[Reply(503)] * 4, Reply(400), Reply(delay=5))
    results = [either("架空の法律", save=True), either("架空の法律")]
    tools.configure(HOUKI_EGOV_TIMEOUT="0.1")
    results.append(either("架空の法律"))
    tools.configure(HOUKI_EGOV_TIMEOUT="", HOUKI_EGOV_BASE_URL=f"http://127.0.0.1:{closed_port()}")
    results.append(either("架空の法律"))
    assert [outcome(result) for result in results] == [
        ("SOURCE_API_ERROR", True),
        ("SOURCE_API_ERROR", False),
        ("SOURCE_TIMEOUT", True),
        ("SOURCE_UNAVAILABLE", True),
    ]
    assert (results[0]["detail"]["status"], results[3]["detail"]["cause"]) == (503, "ECONNREFUSED")
    assert all("/laws?" in each["detail"]["url"] and "next_actions" not in each for each in results)


def test_ga027_lf021_the_size_limit(either, egov, files):
    fifty = [b"x" * MIB] * 50
    declared, undeclared = drip(head("Content-Length: 52428801")), Reply(raw=[head(), *fifty, b"x"])
    egov.script(either.endpoint, declared, undeclared, Reply(raw=[head(), *fifty, *fifty[:2]]))
    for size, shown in [(52428801, "50.0"), (52428801, "50.0"), (52 * MIB, "52.0")]:
        result = either(save=True)
        assert outcome(result) == ("FILE_TOO_LARGE", False) and not on_disk(files)
        assert result["error"] == f"ファイルが大きすぎます: {shown} MB（上限 50.0 MB）"
        assert result["hint"] == "保存せず url をそのまま使ってください"
        assert result["detail"] == {"bytes": size, "url": either()["url"]}
    egov.script(either.endpoint, Reply(raw=[head("Content-Length: 52428800"), *fifty]))
    assert either(save=True)["saved"]["bytes"] == 52428800


def test_ga028_lf022_names_are_folded_for_the_table_but_not_for_egov(tools, egov):
    assert tools.text("ＰＬ法")["meta"]["title"] == "製造物責任法"
    assert tools.text("労基法　")["meta"]["title"] == "労働基準法"
    assert tools.attachment("ＰＬ法", src="./pict/a.jpg")["code"] == "ATTACHMENT_NOT_FOUND"
    assert not egov.asked("/laws")
    tools.text("　ＡＢ－法 ")
    assert egov.asked("/laws")[0].query["law_title"] == "ＡＢ－法"


@each("more", [{}, {"at": "2026-04-01", "save": True}])
def test_ga030_lf023_partial_matches_are_only_candidates(either, egov, more):
    result = either("所得税法施行", **more)
    assert outcome(result) == ("LAW_NOT_FOUND", False)
    assert result["error"] == "完全一致する法令名がありません: 所得税法施行（部分一致 2 件）"
    assert actions(result) == [
        (either.tool, {"law_name": "所得税法施行令"} | either.base | more),
        (either.tool, {"law_name": "所得税法施行規則"} | either.base | more),
        ("search_law", {"keyword": "所得税法施行"}),
    ]
    assert "所得税法施行規則" in result["hint"] and ("2026-04-01" in result["hint"]) == bool(more)
    assert [(each.path, each.query.get("asof")) for each in egov.requests] == [
        ("/laws", more.get("at"))
    ]


# ==== Arguments ===================================================================================


def test_an_unknown_tool(tools):
    result = tools.call("get_law")
    assert outcome(result) == ("UNKNOWN_TOOL", False) and actions(result) == [("list_tools", None)]
    assert all(name in result["hint"] for name in houki.TOOLS)


def test_every_violation_is_reported_at_once(tools):
    result = tools.call("list_attachments", limit=501, path="/tmp")
    assert (
        result["error"]
        == "引数が tools/list の inputSchema に合いません: law_name: 必須の引数です; "
        "limit: 500 以下で指定してください; path: inputSchema に無い引数です"
    )
    assert actions(result) == [("list_tools", None)]


def test_property_the_argument_check(tools):
    text = dict.fromkeys([None, 1, False, ()], "文字列で指定してください")
    long = text | {"あ" * 501: "500 文字以下で指定してください", "あ" * 500: None}
    whole = dict.fromkeys([None, "1", 1.5, True, float("inf")], "整数で指定してください")
    verdicts = {
        "law_name": text | {
            "あ" * 501: long["あ" * 501],
            "": "空文字は指定できません",
            "所基通": None,
        },
        "file_type": text | {
            "XML": "xml・json・html・rtf・docx のどれかで指定してください",
            "rtf": None,
        },
        "at": text | {"2024-04-1": "YYYY-MM-DD の形で指定してください", "2024-02-29": None},
        "src": long,
        "query": long,
        "save": dict.fromkeys([None, "true", 1], "true か false で指定してください") | {
            False: None
        },
        "offset": whole | {-1: "0 以上で指定してください", 0: None, 10**30: None},
        "limit": whole | {
            0: "1 以上で指定してください",
            501: "500 以下で指定してください",
            2.0: None,
        },
    }
    shapes = {
        "get_law_file": (["law_name", "file_type"], ["at", "save"]),
        "get_attachment": (["law_name"], ["src", "at", "save"]),
        "list_attachments": (["law_name"], ["at", "query", "offset", "limit"]),
    }
    rng = random.Random(1)
    for _ in range(2000):
        tool, (required, optional) = rng.choice(list(shapes.items()))
        names = [n for n in verdicts if rng.random() < (0.7 if n in required + optional else 0.05)]
        given = {name: rng.choice(list(verdicts[name])) for name in names}
        expected = {name: "必須の引数です" for name in required if name not in given}
        for name, value in given.items():
            is_known = name in required + optional
            expected[name] = verdicts[name][value] if is_known else "inputSchema に無い引数です"
        issues = [
            {"path": name, "message": message} for name, message in expected.items() if message
        ]
        result = tools.call(tool, **given)
        assert result.get("detail", {}).get("issues", []) == issues, given
        assert result["code"] == ("INVALID_ARGUMENT" if issues else "OUT_OF_SCOPE")


def test_huge_arguments_get_a_small_refusal(tools, egov):
    huge = "あ" * 10_000_000
    for result in (tools.text(huge), tools.text(**{huge: 1}), tools.call(huge)):
        assert result["code"] in ("INVALID_ARGUMENT", "UNKNOWN_TOOL") and len(str(result)) < 3000
    assert not egov.requests


def test_a_bug_is_an_internal_error(tools, monkeypatch, caplog):
    monkeypatch.setattr(houki, "look_up", lambda name: 1 / 0)
    result = tools.text()
    assert outcome(result) == ("INTERNAL_ERROR", False)
    assert result["detail"] == {"cause": "division by zero"} and "Traceback" in caplog.text


# ==== From a name to one law ======================================================================


@each(
    "law_id, names",
    {
        "420AC0000000056": [
            "保険法",
            "保険 法",
            "「保険法」",
            "\ufeff保険法\u200b",
            "４２０ＡＣ0000000056",
        ],
        "502M60000200047": ["漁業法施行規則"],
        "322AC0000000054": [
            "私的独占の禁止及び公正取引の確保に関する法律",
            "昭和二十二年法律第五十四号",
        ],
        "324AC0000000185": ["ＪＩＳ法", "JIS法", "JIS 法"],
        "417M60000100021": ["石綿則"],
        "411AC0000000127": [
            "平成11年法律第127号",
            "平成１１年 法律 第１２７号",
            "平成一一年法律一二七号",
        ],
        "401AC0000000091": ["平成元年法律第91号", "平成1年法律第91号"],
        "321CONSTITUTION": ["昭和二十一年憲法", "昭和21年憲法", "321CONSTITUTION"],
        "336RJNJ09034000": ["昭和36年人事院規則9-34", "人事院規則9−34(初任給調整手当)"],
        "LID2": [
            "令和二年度のテスト法 抄",
            "e-テスト法",
            "ﾃｽﾄﾃﾞｰﾀ法",
            unicodedata.normalize("NFD", "テストデータ法"),
        ],
    }.items(),
)
def test_names_as_people_type_them(tools, law_id, names):
    assert {name: tools.text(name)["meta"]["law_id"] for name in names} == dict.fromkeys(
        names, law_id
    )


@each(
    "name",
    [
        "pl法",
        "411AC0000000999",
        "平成11年法律第12号",
        "昭和二十一年",
        "初任給調整手当",
        "民法第1条",
    ],
)
def test_a_near_miss_is_never_taken(tools, name):
    assert tools.text(name)["code"] == "LAW_NOT_FOUND"


def test_a_citation_finds_the_law_only_if_title_and_number_agree(tools):
    names = {
        "民法（明治二十九年法律第八十九号）": CIVIL_CODE,
        "⺠法(明治29年4月27日法律第89号)": CIVIL_CODE,
        "明治29年法律第八十9号": CIVIL_CODE,
        "元号を改める政令（平成31年政令第143号）": "431CO0000000143",
        "保険法（明治二十九年法律第八十九号）": None,
        "平成11年法律第百2七号": "411AC0000000127",
    }
    assert {name: tools.text(name).get("meta", {}).get("law_id") for name in names} == names


def test_the_table_needs_no_request(tools, egov):
    rows = [line.split() for line in houki.TABLE.splitlines()]
    assert len({row[0] for row in rows}) == 128
    for law_id, law_num, title, *abbreviations in rows:
        for name in abbreviations:
            meta = tools.text(name)["meta"]
            assert (meta["law_id"], meta["law_num"], meta["title"]) == (law_id, law_num, title)
    assert not egov.requests


@each(
    "name, at, law_ids",
    [
        ("元号を改める政令", {}, ["364CO0000000001", "431CO0000000143"]),
        ("労働三法", {}, ["321AC0000000025", "322AC0000000049"]),
        ("漁業法施行規則", {"at": "2020-09-01"}, ["325M50010000016", "502M60000200047"]),
    ],
)
def test_a_tie_offers_each_law_by_id(tools, egov, name, at, law_ids):
    result = tools.text(name, **at)
    assert outcome(result) == ("LAW_NOT_FOUND", False)
    for law_id, (tool, example) in zip(law_ids, actions(result), strict=True):
        assert law_id in result["hint"] and egov.laws[law_id].law_num in result["hint"]
        assert example == {"law_name": law_id, "file_type": "xml"} | at
        assert tools.call(tool, **example)["meta"]["law_id"] == law_id
    assert not any("asof" in request.query for request in egov.requests[1:])


def test_a_title_beats_an_abbreviation_even_when_repealed(tools, egov):
    egov.laws["420AC0000000056"].repealed_on = "2020-01-01"
    egov.laws["211AC0000000070"].abbrev = "保険法"
    for meta in (tools.text("保険法")["meta"], tools.listing("保険法")["meta"]):
        assert meta["law_id"] == "420AC0000000056"
        assert (meta["repeal_status"], meta["repeal_date"]) == ("Repeal", "2020-01-01")


def test_every_page_is_read(tools, egov):
    egov.page_size = 1
    assert tools.text("保険法")["meta"]["law_id"] == "420AC0000000056"
    result = tools.text("法")
    assert f"部分一致 {len(egov.requests) - 2} 件" in result["error"] and len(actions(result)) == 6


def test_typed_text_stays_text_in_the_url(tools, egov):
    name = "a&asof=1#/../%41+\r\nX: y"
    assert tools.text(name)["code"] == "LAW_NOT_FOUND"
    assert egov.requests[0].query["law_title"] == name and "asof" not in egov.requests[0].query


def test_a_reply_about_another_law_is_refused(tools, egov, files):
    egov.laws["411AC0000000127"].texts[0].revision_id = CIVIL_NOW
    for result in (tools.text(FLAG_LAW, save=True), tools.listing(FLAG_LAW)):
        assert result["code"] == "SOURCE_API_ERROR" and CIVIL_NOW in result["error"]
    assert not on_disk(files)


# ==== The attachment list =========================================================================


def test_the_list_and_its_pages(tools, egov):
    result, url = tools.listing(at="2024-04-01", limit=2), f"{egov.base_url}/attachment/{TRIAL_NOW}"
    assert [result[key] for key in ("count", "matched", "next_offset", "zip_url")] == [3, 3, 2, url]
    assert result["attachments"][1] == {
        "src": "./pict/b.pdf",
        "file_name": "b.pdf",
        "file_type": "pdf",
        "content_type": "application/pdf",
        "url": f"{url}?src=.%2Fpict%2Fb.pdf",
        "location": None,
        "subjects": [],
        "updated": UPDATED,
    }
    assert actions(result) == [
        ("get_attachment", {"law_name": "テスト法", "src": "./pict/a.jpg", "at": "2024-04-01"}),
        ("pdf-reader-mcp:read_url", {"url": f"{url}?src=.%2Fpict%2Fb.pdf"}),
    ]
    last, beyond = tools.listing(offset=2, limit=1.0), tools.listing(offset=3)
    assert [each["file_name"] for each in last["attachments"]] == ["body-only.pdf"]
    assert last["next_offset"] is beyond["next_offset"] is None
    assert (
        beyond["attachments"] == [] and "next_actions" not in beyond and "offset" in beyond["note"]
    )
    assert len(tools.listing(add_law(egov, listed=map(str, range(51))))["attachments"]) == 50


def test_figures_without_a_file_are_no_attachments(tools):
    result = tools.listing("所得税法施行規則")
    assert (result["count"], result["zip_url"], result["attachments"]) == (0, None, [])
    assert "3 件" in result["note"]
    hint = tools.attachment("所得税法施行規則")["hint"]
    assert "e-Gov にファイルがありません" in hint and "Fig 要素もありません" not in hint


@each(
    "related, subjects",
    {
        "（第一条関係）": "一",
        "（第２条の２第１項、第３条及び第一条関係）": "枝三一",
        "（第二条ノ二関係）": "枝",
        "（第一条から第三条まで関係）": "一二枝三",
        **{f"（第二条{dash}第三条関係）": "二枝三" for dash in "-－‐‑–—―−～〜"},
        "（第四条、第五条、第十一条関係）": "",
        "（附則第二条関係）": "",
        "（附則第一条第二項、第二条関係）": "",
        "（法第二条関係）（第三条関係）": "三",
        "（第一条、施行令第二条、本則第三条関係）": "一三",
        "（民法（明治二十九年法律第八十九号）第二条関係）": "",
    }.items(),
)
def test_subjects_are_the_captions_of_cited_articles(tools, egov, related, subjects):
    captions = {"1": "（一）", "2": "（二）", "2_2": "（枝）", "3": "（三）", "4": ""}
    quoted = f"<NewProvision>{article('5', '', '（引用）')}</NewProvision>"
    body = main_provision(quoted, *(article(num, "", text) for num, text in captions.items()))
    body += f"<SupplProvision>{article('11', '', '（附則）')}</SupplProvision>"
    (entry,) = tools.listing(add_law(egov, body + appendix("様式", related, "a.pdf")))[
        "attachments"
    ]
    assert entry["subjects"] == [f"（{caption}）" for caption in subjects]


@each(
    "query, found",
    {
        "在留資格変更": "a",
        "第30号様式": "a",
        "別記 第三十号様式": "a",
        "第三十号の二様式": "b",
        "第302号": "",
        "様式第一号": "c",
        "出生届": "c",
        "ｂ．ｐｄｆ": "b",
        "様式第二十条": "",
        " ": "abc",
    }.items(),
)
def test_query_finds_forms_by_purpose_or_number(tools, egov, query, found):
    body = main_provision(article("20", "第二十条", "（在留資格の変更）"))
    body += appendix("別記第三十号様式", "第二十条関係", "a.pdf") + appendix(
        "第三十号の二様式", "", "b.pdf"
    )
    result = tools.listing(
        add_law(egov, body + appendix("様式第１号", "出生の届書", "c.pdf")), query=query
    )
    assert "".join(each["file_name"][0] for each in result["attachments"]) == found
    assert (result["count"], result["matched"]) == (3, len(found))
    assert ("query を付けずに" in result["note"]) == (not found)


def random_element(rng, depth):
    def words():
        ruby = "<Ruby>字<Rt>じ</Rt></Ruby>"
        return "".join(rng.choices(["別表", " ", "　", "\n ", "&amp;", ruby, "<Sup>2</Sup>"], k=3))

    if depth == 0 or rng.random() < 0.2:
        return figure(rng.choice(["", *(f"./pict/{n}.jpg" for n in range(30))]))
    appendices = [f"Appdx{kind}" for kind in ("", "Table", "Style", "Note", "Format", "Fig")]
    supplementary = [f"SupplProvision{kind}" for kind in ("", "", *appendices[:3])]
    tag = rng.choice([*appendices, *supplementary, "Article", "Article", "Item", "ArithFormula"])
    headings = [f"{tag}Title", "RelatedArticleNum", "ArithFormulaNum", "ArticleCaption"]
    children = [f"<{name}>{words()}</{name}>" for name in headings if rng.random() < 0.6]
    children += [random_element(rng, depth - 1) for _ in range(rng.randrange(4))]
    rng.shuffle(children)
    attribute = {"SupplProvision": rng.choice(["", f' AmendLawNum="令{depth}"'])}.get(
        tag, ' Num="3_2"'
    )
    return f"<{tag}{attribute}>{''.join(children)}</{tag}>"


def naive_locations(xml):
    root = ElementTree.fromstring(re.sub("<Rt>.*?</Rt>", "", xml))
    parents = {child: parent for parent in root.iter() for child in parent}

    def heading(element, tag):
        return " ".join(
            "".join(next(iter(element.findall(tag)), ElementTree.Element("")).itertext()).split()
        )

    locations = {}
    for element in root.iter("Fig"):
        above = [element]
        while above[-1] is not root:
            above.append(parents[above[-1]])
        place = next(each for each in above if re.match("Appdx|Suppl|Article|Law$", each.tag))
        location = {"tag": place.tag}
        if place.tag == "Article":
            location["article"] = place.get("Num")
            location["title"] = heading(place, "ArticleTitle") + heading(place, "ArticleCaption")
        elif "Appdx" in place.tag:
            title = "ArithFormulaNum" if place.tag.endswith("Appdx") else f"{place.tag}Title"
            location["title"] = heading(place, title)
            location["related_article"] = heading(place, "RelatedArticleNum")
        location["amend_law_num"] = next(filter(None, (e.get("AmendLawNum") for e in above)), None)
        locations.setdefault(element.get("src"), {k: v for k, v in location.items() if v})
    return locations


def test_property_the_figure_reader_agrees_with_a_naive_reading(tools, egov):
    rng = random.Random(2)
    for _ in range(150):
        listed = [f"./pict/{rng.randrange(40)}.jpg" for _ in range(rng.randrange(5))]
        law = add_law(egov, "".join(random_element(rng, 4) for _ in range(3)), listed)
        locations = naive_locations(egov.laws["LID9"].texts[0].xml)
        expected = [
            (src, locations.get(src)) for src in dict.fromkeys([*listed, *locations]) if src
        ]
        tools.configure()
        assert [(e["src"], e["location"]) for e in tools.listing(law)["attachments"]] == expected


# ==== The network =================================================================================

CUT_SHORT = {
    "content-length": head("Content-Length: 99") + b"cut",
    "chunked": head("Transfer-Encoding: chunked") + b"9\r\ncut",
    "no last chunk": head("Transfer-Encoding: chunked") + b"3\r\n   \r\n",
    "gzip": head("Content-Encoding: gzip") + gzip.compress(b" " * 999)[:-9],
    "gzip checksum": head("Content-Encoding: gzip") + gzip.compress(b" ")[:-8] + bytes(8),
    "not http": b"hello\r\n",
    "dropped": b"",
}


@each("fault", CUT_SHORT)
def test_a_download_cut_short_is_retried_and_never_kept(either, egov, files, fault):
    first, before = either(save=True), on_disk(files)
    egov.script(either.endpoint, *[Reply(raw=[CUT_SHORT[fault]])] * 7)
    result = either(save=True)
    assert outcome(result) == (
        "SOURCE_UNAVAILABLE" if fault == "dropped" else "SOURCE_API_ERROR",
        True,
    )
    assert on_disk(files) == before
    assert either(save=True)["saved"] == first["saved"] and not egov.scripts


@each("endpoint", ["/laws", "/law_data"])
def test_api_replies_cut_short_are_retried(tools, egov, endpoint):
    egov.script(
        endpoint, *(Reply(raw=[CUT_SHORT[fault]]) for fault in ("no last chunk", "gzip", "dropped"))
    )
    assert tools.listing()["count"] == 3 and len(egov.asked(endpoint)) == 4


PORTAL = b"<!DOCTYPE html><html><body>Sign in</body></html>"
NOT_ANSWERS = [
    Reply(200, PORTAL, {"Content-Type": "text/html"}),
    Reply(200, b"<html><body/></html>"),
    Reply(200, b""),
    Reply(204),
    Reply(206, b"part"),
    Reply(200, b"brotli", {"Content-Encoding": "br"}),
    error(200, "500001"),
    error(200, "500001", form="xml"),
]
HIT = {"law_info": {"law_id": "LID1", "law_num": "n"}, "revision_info": {"law_title": "テスト法"}}
BAD_SEARCHES = [[], {}, None, {"laws": {}}, {"laws": [1]}, {"laws": [{}]}, {"count": 1}]
BAD_SEARCHES += [{"laws": [HIT | {"law_info": {"law_id": 1}}]}, {"laws": [HIT], "next_offset": "1"}]
BAD_XML = [
    b"<law_data_response><law_info>",
    b"<law_data_response>\xff</law_data_response>",
    b'<?xml version="1.0" encoding="Shift_JIS"?><law_data_response/>',
    b'<!DOCTYPE a [<!ENTITY a "a">]><law_data_response>&a;</law_data_response>',
]


@each("reply", [*NOT_ANSWERS, Reply(200, b"Sign in", {"Content-Type": "text/html; charset=utf-8"})])
def test_a_page_is_never_saved_as_a_file(either, egov, files, reply):
    egov.script(either.endpoint, reply)
    assert outcome(either(save=True)) == ("SOURCE_API_ERROR", True)
    assert not on_disk(files) and len(egov.asked(either.endpoint)) == 1


def test_html_and_json_are_saved_where_they_were_asked_for(tools, egov):
    page = Reply(200, PORTAL, {"Content-Type": "text/html", "Content-Disposition": "attachment"})
    data = Reply(200, b'{"tag": "Law"}', {"Content-Type": "application/json"})
    egov.script("/law_file", page, data, data, error(200, "500001"), zipped(b"ONE"))
    assert saved_bytes(tools.text("民", "html", save=True)) == PORTAL
    assert saved_bytes(tools.text("民", "json", save=True)) == data.body
    assert tools.text("民", "xml", save=True)["code"] == "SOURCE_API_ERROR"
    assert tools.text("民", "json", save=True)["code"] == "SOURCE_API_ERROR"
    assert saved_bytes(tools.text("民", "xml", save=True)) == b"ONE"


@each(
    "endpoint, reply",
    [
        *itertools.product(["/laws", "/law_data"], NOT_ANSWERS),
        *(("/laws", Reply(200, body)) for body in [b'{"laws": [', b"[" * 100_000]),
        *(("/laws", Reply(200, encode(page))) for page in BAD_SEARCHES),
        *(("/law_data", Reply(200, body)) for body in BAD_XML),
    ],
)
def test_an_unreadable_api_reply_is_an_error_and_is_not_cached(tools, egov, endpoint, reply):
    egov.script(endpoint, reply)
    result = tools.listing()
    assert outcome(result) == ("SOURCE_API_ERROR", True) and endpoint in result["detail"]["url"]
    assert tools.listing()["count"] == 3


def test_law_data_needs_a_revision_id(tools, egov):
    egov.script("/law_data", Reply(200, b"<law_data_response><revision_info/></law_data_response>"))
    assert outcome(tools.listing()) == ("SOURCE_API_ERROR", False)


@each("step", [0, 1])
def test_paging_that_never_ends(tools, egov, step):
    offsets = itertools.count(1, step)
    egov.fault = lambda request: Reply(200, encode({"laws": [HIT], "next_offset": next(offsets)}))
    assert tools.text("テスト法")["code"] == "SOURCE_API_ERROR" and len(egov.requests) <= 100


@each(
    "endpoint, start, filler",
    [
        ("/laws", b"", b" "),
        ("/law_file", b"", b"x"),
        ("/law_data", b"<law_data_response>", b"<a>"),
        ("/law_data", b"<law_data_response><a b='", b"x"),
        ("/law_data", b"<law_data_response><ArticleTitle>", b"x"),
        ("/law_data", b"<law_data_response>", b"x"),
    ],
)
def test_a_reply_that_expands_to_gigabytes_is_refused_in_bounded_memory(
    tools, egov, files, endpoint, start, filler
):
    body = gzip.compress(start) + gzip.compress(filler * MIB) * 2000
    egov.script(endpoint, Reply(200, body, {"Content-Encoding": "gzip"}))
    tracemalloc.start()
    result = tools.text(save=True) if endpoint == "/law_file" else tools.listing()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["code"] == "SOURCE_API_ERROR" and len(egov.asked(endpoint)) == 1
    assert peak < 64 * MIB and not on_disk(files)


def test_maintenance_is_named_and_not_retried(tools, egov):
    egov.script("/laws", Reply(403, "<title>システムメンテナンス中です</title>".encode()))
    result = tools.text()
    assert outcome(result) == ("SOURCE_API_ERROR", True) and "メンテナンス" in result["error"]
    assert len(egov.requests) == 1


def test_retry_after_replaces_the_pause_unless_it_passes_the_deadline(tools, egov):
    assert houki.read_settings({}, 1).retry_pauses == (0.5, 1, 2)
    tools.configure(pauses=(60, 60, 60))
    egov.script("/laws", Reply(429, headers={"Retry-After": "0"}), Reply(503))
    assert tools.text()["detail"]["status"] == 503 and len(egov.requests) == 2
    tools.configure()
    egov.script("/laws", Reply(429, headers={"Retry-After": "3600"}))
    assert outcome(tools.text()) == ("SOURCE_RATE_LIMITED", True) and len(egov.requests) == 3


STALLS = {
    "silence": lambda: Reply(delay=5),
    "body": lambda: drip(head("Content-Length: 9999"), b" "),
    "endless body": lambda: drip(head(), b" "),
    "headers": lambda: drip(b"HTTP/1.1 200 OK\r\nX-Slow: "),
    "slow 503": lambda: Reply(503, delay=0.2),
}


@each("stall", STALLS)
def test_stalled_calls_end_at_the_deadline_and_free_their_places(tools, egov, files, stall):
    tools.configure(HOUKI_EGOV_TIMEOUT="0.4")
    egov.fault = lambda request: STALLS[stall]()
    names = ["民", "民法", "保険法", "労基法"] * 3
    calls = [tools.ask("get_law_file", law_name=name, file_type="xml", save=True) for name in names]
    codes = {result["code"] for result in tools.together(*calls)}
    assert codes - {"SOURCE_API_ERROR" if stall == "slow 503" else None} == {"SOURCE_TIMEOUT"}
    assert not on_disk(files)
    egov.fault = lambda request: None
    assert "saved" in tools.text(save=True)


def test_calls_that_need_no_request_do_not_queue(server, egov):
    server.call("list_attachments", law_name="テスト法")
    egov.fault = lambda request: Reply(delay=20)
    for _ in range(50):
        server.start("get_law_file", law_name="民", file_type="xml", save=True)
    wait_until(lambda: egov.waiting == 4)
    assert server.call("get_law_file", law_name="民", file_type="xml")["meta"]["title"] == "民法"
    assert server.call("list_attachments", law_name="テスト法")["count"] == 3
    assert egov.most_waiting == 4


def test_redirects_stay_within_the_origin(tools, egov):
    egov.script("/law_file", Reply(302, headers={"Location": f"/api/2/law_file/rtf/{CIVIL_CODE}"}))
    assert saved_bytes(tools.text("民", save=True)) == content_of(CIVIL_NOW, "rtf")
    with Egov(sample_laws()) as other:
        here = egov.base_url.removeprefix("http://")
        for target in [
            other.base_url,
            f"https://{here}",
            f"ftp://{here}",
            f"//u:s3cret@{here}",
            "//[",
        ]:
            egov.requests.clear()
            egov.script("/law_file", Reply(307, headers={"Location": f"{target}/laws"}))
            result = tools.text("民", save=True)
            assert outcome(result) == ("SOURCE_API_ERROR", False) and "s3cret" not in str(result)
            assert len(egov.requests) == 1 and not other.requests
    egov.fault = lambda request: Reply(301, headers={"Location": request.line})
    assert outcome(tools.text("民", save=True)) == ("SOURCE_API_ERROR", False)


@each("code, cause", [(socket.EAI_NONAME, "ENOTFOUND"), (socket.EAI_AGAIN, "EAI_AGAIN")])
def test_a_failed_name_lookup_names_its_cause(tools, monkeypatch, code, cause):
    def fail(*_):
        raise socket.gaierror(code, "no")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    assert tools.text()["detail"]["cause"] == cause


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, with its key in the same file."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("tls")
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    request = ["openssl", "req", *options.split(), "-keyout", "key", "-out", "cert"]
    subprocess.run(request, cwd=folder, check=True, capture_output=True)
    (folder / "both").write_bytes((folder / "key").read_bytes() + (folder / "cert").read_bytes())
    return folder / "both"


@pytest.fixture
def secure_egov(certificate, tools):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with Egov(sample_laws(), context) as server:
        tools.configure(HOUKI_EGOV_BASE_URL=server.base_url)
        yield server


def test_a_private_authority_needs_ssl_cert_file(tools, secure_egov, certificate, monkeypatch):
    result = tools.text()
    assert outcome(result) == ("SOURCE_API_ERROR", False) and "SSL_CERT_FILE" in result["hint"]
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tools.configure()
    assert "saved" in tools.text(save=True)
    tools.configure(HOUKI_EGOV_TIMEOUT="0.4")
    secure_egov.script("/law_file", drip(head()))
    assert tools.text("民", save=True)["code"] == "SOURCE_TIMEOUT"
    wait_until(lambda: secure_egov.hang_ups == 1)


def test_a_proxy_works_or_is_named_without_its_password(
    tools, secure_egov, certificate, monkeypatch, caplog
):
    def ask(proxy_url, no_proxy=""):
        monkeypatch.setenv("https_proxy", proxy_url)
        monkeypatch.setenv("no_proxy", no_proxy)
        tools.configure()
        return tools.text("民", save=True)

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    caplog.set_level("INFO")
    with Proxy(secure_egov.server_port) as proxy:
        address = f"127.0.0.1:{proxy.server_port}"
        assert "saved" in ask(f"http://{CREDENTIALS}@{address}") and proxy.tunnels == 1
        assert "saved" in ask(f"http://{CREDENTIALS}@{address}", "127.0.0.1") and proxy.tunnels == 1
        dead = f"http://{CREDENTIALS}@127.0.0.1:{closed_port()}"
        for url in [
            f"http://x:s3cret@{address}",
            dead,
            f"http:/{CREDENTIALS}@{address}",
            "//127.0.0.1:s3cret",
        ]:
            result = ask(url)
            assert result["code"] == "SOURCE_UNAVAILABLE" and "HTTPS_PROXY" in result["hint"]
            assert "s3cret" not in str(result) + caplog.text


def test_an_error_page_that_quotes_the_proxy_password_is_not_shown(tools, egov):
    egov.script("/laws", Reply(400, b"Bad request: Proxy-Authorization%3A%20Basic%20czNjcmV0"))
    result = tools.text()
    assert result["detail"]["status"] == 400 and "czNjcmV0" not in str(result)


def test_simultaneous_and_repeated_calls_share_requests(tools, egov):
    egov.latency = 0.02
    results = tools.together(
        *(tools.ask("list_attachments", law_name="テスト法") for _ in range(20))
    )
    assert results == [tools.listing()] * 20
    assert [request.path for request in egov.requests] == ["/laws", "/law_data/LID1"]
    for _ in range(2):
        tools.attachment(save=True)
    assert len(egov.requests) == 4


def test_simultaneous_calls_share_a_failure_but_each_names_its_own_tool(tools, egov):
    names = ["list_attachments", "get_attachment"]
    results = tools.together(*(tools.ask(name, law_name="民", at="2000-01-01") for name in names))
    assert [result["tool"] for result in results] == names and len(egov.requests) == 1


def test_a_shared_request_survives_the_call_that_started_it(tools, egov):
    egov.script("/laws", Reply(delay=5))
    impatient = asyncio.wait_for(tools.ask("list_attachments", law_name="テスト法"), 0.2)

    async def scenario():
        first = asyncio.create_task(impatient)
        await asyncio.sleep(0.05)
        second = await tools.ask("list_attachments", law_name="テスト法")
        return type(first.exception()), second["count"]

    assert tools.runner.run(scenario()) == (TimeoutError, 3)


@each(
    "first, second, requests",
    [
        ("01T12:00", "01T12:09", 1),
        ("01T12:00", "01T12:10", 2),
        ("01T08:59", "01T09:01", 1),
        ("01T23:59", "02T00:00", 2),
    ],
)
def test_the_cache_ends_after_ten_minutes_or_at_midnight_in_japan(
    tools, egov, monkeypatch, first, second, requests
):
    for moment in (first, second):
        now = datetime.fromisoformat(f"2026-04-{moment}+09:00").timestamp()
        monkeypatch.setattr(time, "time", lambda now=now: now)
        tools.text()
    assert len(egov.requests) == requests


def test_the_cache_is_bounded(tools, egov):
    names = ["あ" * length for length in range(1, houki.CACHE_ENTRIES + 2)]
    for name in [*names, names[-1], names[0]]:
        tools.text(name)
    assert len(egov.requests) == len(names) + 1


def test_two_hundred_calls_at_once_with_a_fifth_of_the_replies_failing(server, egov, files):
    rng, now = random.Random(3), {"Retry-After": "0"}
    faults = [Reply(503, headers=now), Reply(429, headers=now), Reply(raw=[CUT_SHORT["chunked"]])]
    egov.fault = lambda request: (
        rng.choice(faults * 9 + NOT_ANSWERS) if rng.random() < 0.2 else None
    )
    egov.latency = 0.002
    calls = [
        ("get_law_file", {"law_name": "民法", "file_type": "rtf", "save": True}),
        ("get_law_file", {"law_name": "労基法", "file_type": "docx"}),
        ("get_attachment", {"law_name": "テスト法", "src": "a.jpg", "save": True}),
        ("list_attachments", {"law_name": FLAG_LAW}),
    ]
    server.call("list_attachments", law_name="テスト法")
    numbers = [server.start(tool, **arguments) for tool, arguments in calls * 50]
    responses = [server.receive() for _ in numbers]
    assert sorted(response["id"] for response in responses) == numbers
    results = [response["result"]["structuredContent"] for response in responses]
    assert all(result["code"].startswith("SOURCE_") for result in results if "code" in result)
    bodies = {saved_bytes(result) for result in results if "saved" in result}
    assert bodies == {content_of(CIVIL_NOW, "rtf"), content_of(TRIAL_NOW, "./pict/a.jpg")}
    assert houki.verify(files)[1] and egov.most_waiting <= 4


# ==== Saving ======================================================================================


def test_property_any_sent_name_is_saved_inside_under_a_safe_name(tools, egov, tmp_path, files):
    pieces = [*"/\\. :*\0é\u202e様ア😀-a", "..", "CON", "nul", ".receipt.json", "様" * 70, ".lock"]
    rng = random.Random(4)
    for _ in range(150):
        sent = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        egov.script("/law_file", named(f"attachment; filename*=UTF-8''%{sent.encode().hex('%')}"))
        path = Path(tools.text("民", save=True)["saved"]["path"])
        assert path.parent.parent == files and len(path.name.encode()) <= 201, sent
        assert re.fullmatch("[A-Za-z_様ア.-]+|[0-9A-Z]+.xml", path.name.strip(".")), sent
        assert path.name == path.name.strip(".") and path.name.split(".")[0] not in ("CON", "nul")
    assert list(tmp_path.iterdir()) == [files] and houki.verify(files)[1]


@posix_only
@each("link", ["", f"/{CIVIL_NOW}.xml", f"/{CIVIL_NOW}.xml.receipt.json"])
def test_nothing_is_written_through_a_link(tools, files, tmp_path, link):
    (outside := tmp_path / "outside").mkdir()
    path = files / (CIVIL_NOW + link)
    path.parent.mkdir(parents=True)
    path.symlink_to(outside / "target" if link else outside)
    assert tools.text(save=True)["code"] == "SAVE_FAILED" and not on_disk(tmp_path)


@posix_only
def test_the_files_directory_itself_may_be_a_link(tools, files, tmp_path):
    (tmp_path / "real").mkdir()
    files.symlink_to(tmp_path / "real")
    assert tools.text(save=True)["saved"]["path"].startswith(str(files))
    assert houki.verify(files)[1]


def test_an_unusable_directory_fails_only_saves(tools, files):
    files.write_bytes(b"a file, not a directory")
    result = tools.text(save=True)
    assert outcome(result) == ("SAVE_FAILED", False)
    assert str(files) in result["error"] and "HOUKI_EGOV_FILES_DIR" in result["hint"]
    assert "url" in tools.text()


@each("successes", [0, 1], ids=["the file", "its receipt"])
def test_a_full_disk_leaves_the_earlier_copy(tools, egov, files, monkeypatch, successes):
    def fsync(descriptor):
        if next(calls) >= successes:
            raise OSError(errno.ENOSPC, "No space left on device")

    tools.text(save=True)
    before, calls = on_disk(files), itertools.count()
    monkeypatch.setattr(os, "fsync", fsync)
    egov.script("/law_file", named(f'attachment; filename="{CIVIL_NOW}.xml"'))
    result = tools.text(save=True)
    assert result["code"] == "SAVE_FAILED" and "No space" in result["error"]
    assert on_disk(files) == before and len(egov.asked("/law_file")) == 2


def test_processes_saving_one_file_keep_it_whole_and_lose_no_record(env, tools, egov, files):
    header = f'attachment; filename="{CIVIL_NOW}.xml"'
    egov.fault = lambda request: named(header, request.line.encode() * 999)
    days = [f"2026-07-{day:02}" for day in range(1, 31)]
    with Client(SERVER, env) as one, Client(SERVER, env) as two:
        for client, day in zip([one, two] * 15, days, strict=True):
            client.start("get_law_file", law_name="民", file_type="xml", at=day, save=True)
        assert not any(client.receive()["result"]["isError"] for client in [one, two] * 15)
    assert houki.verify(files)[1]
    tools.go_offline()
    assert all("saved" in tools.text("民", at=day) for day in days)


# ==== The server ==================================================================================


def test_a_session_with_the_sdk_client(env, egov):
    from mcp import ClientSession, StdioServerParameters, stdio_client

    async def session():
        async def note(size, total, message):
            progress.append((size, total))

        parameters = StdioServerParameters(command=SERVER[0], args=SERVER[1:], env=env)
        async with (
            stdio_client(parameters, sys.__stderr__) as pipes,
            ClientSession(*pipes) as client,
        ):
            arguments = {"law_name": "民法", "file_type": "docx", "save": True}
            return (
                await client.initialize(),
                await client.list_tools(),
                await client.call_tool("get_law_file", arguments, progress_callback=note),
                await client.call_tool("get_attachment"),
            )

    progress = []
    greeting, listed, saved, refused = asyncio.run(session())
    assert greeting.server_info.name == "houki-egov-mcp" and "search_law" in greeting.instructions
    read_only = {tool.name: tool.annotations.read_only_hint for tool in listed.tools}
    assert read_only == {"get_law_file": False, "list_attachments": True, "get_attachment": False}
    for tool in listed.tools:
        schemas = tool.input_schema["properties"]
        assert tool.input_schema["additionalProperties"] is False
        assert all(schema["description"] for schema in schemas.values())
        assert schemas["law_name"]["minLength"] == 1
        assert schemas["at"]["pattern"] == "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"
        assert tool.annotations.idempotent_hint and tool.annotations.destructive_hint is False
    body = content_of(CIVIL_NOW, "docx")
    assert saved_bytes(saved.structured_content) == body and progress == [(len(body), len(body))]
    assert json.loads(saved.content[0].text) == saved.structured_content
    assert "民法" in saved.content[0].text and not saved.is_error
    assert refused.is_error and refused.structured_content["code"] == "INVALID_ARGUMENT"


SIGNALS = "SIGINT", "SIGTERM", "SIGHUP"


def start_stalled_download(server, egov, files):
    egov.script("/law_file", drip(head("Content-Length: 9999")))
    number = server.start("get_law_file", law_name="民", file_type="xml", save=True)
    wait_until(lambda: on_disk(files))
    return number


def test_cancelling_stops_the_download_and_its_retries(server, egov, files):
    number = start_stalled_download(server, egov, files)
    server.send({"method": "notifications/cancelled", "params": {"requestId": number}})
    wait_until(lambda: egov.hang_ups == 1)
    assert "url" in server.call("get_law_file", law_name="民", file_type="xml")
    assert not on_disk(files) and len(egov.requests) == 1


@each("how", ["close", *(pytest.param(name, marks=posix_only) for name in SIGNALS)])
def test_the_server_ends_cleanly_in_mid_download(server, egov, files, how):
    start_stalled_download(server, egov, files)
    if how == "close":
        server.process.stdin.close()
    else:
        server.process.send_signal(getattr(signal, how))
    server.process.wait(timeout=2)
    assert not on_disk(files) and "Traceback" not in server.log()


def test_a_kill_leaves_no_partial_file_under_a_final_name(server, egov, files):
    start_stalled_download(server, egov, files)
    server.process.kill()
    server.process.wait()
    assert [Path(name).suffix for name in on_disk(files)] == [".part"]


def test_a_client_that_never_reads_the_log_does_not_stall_the_server(env):
    with Client(SERVER, env | {"HOUKI_EGOV_TIMEOUT": "5"}, stderr=subprocess.PIPE) as server:
        for length in range(470, 500):  # each is a line of 4 KB, and a pipe holds 64
            result = server.call("get_law_file", law_name="あ" * length, file_type="xml")
            assert result["code"] == "LAW_NOT_FOUND"
        server.process.stdin.close()
        assert server.process.wait(timeout=2) == 0


def test_a_hostile_environment(env, egov, tmp_path):
    directory = tmp_path / "法令 ファイル"
    env |= {"LC_ALL": "C", "LANG": "C", "PYTHONIOENCODING": "cp932", "OTEL_PROPAGATORS": "b3"}
    env["HOUKI_EGOV_FILES_DIR"] = str(directory)
    hit = HIT | {"law_info": {"law_id": "LID1", "law_num": "番号\ud800"}}
    egov.script("/laws", Reply(200, json.dumps({"laws": [hit]}).encode()))
    with Client(SERVER, env) as server:
        result = server.call("get_law_file", law_name="テスト法", file_type="xml", save=True)
        assert result["meta"]["law_num"] == "番号?" and result["saved"]["path"].startswith(
            str(directory)
        )
        server.call("get_law_file", law_name="改\n行", file_type="xml")
        wait_until(lambda: server.log().count(" GET ") == len(egov.requests))
        assert len(server.log().splitlines()) == len(egov.requests) and server.log().isascii()
    assert command(env, "get_law_file", "民法", "xml")[1]["meta"]["title"] == "民法"
    assert command(env, "verify")[1]["ok"] == 1


# ==== The command line ============================================================================


def test_commands_print_what_the_tools_return(env, tools):
    status, printed = command(
        env, "list_attachments", "テスト法", "--query", "別記", "--limit", "1"
    )
    expected = tools.listing(query="別記", limit=1)
    expected["meta"]["retrieved_at"] = printed["meta"]["retrieved_at"]
    assert (status, printed) == (0, expected)
    assert command(env, "get_law_file", "所得税法施行", "xml") == (1, tools.text("所得税法施行"))
    assert command(env, "get_law_file", "民", "txt") == (1, tools.text("民", "txt"))


@each(
    "words",
    ["nonsense", "get_law_file 民", "list_attachments 民 --limit x", "get_attachment 民 --sa"],
)
def test_bad_usage_exits_with_2(env, words):
    done = subprocess.run([*SERVER, *words.split()], env=env, capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"") and b"usage" in done.stderr


@each(
    "name, values",
    {
        "HOUKI_EGOV_BASE_URL": [
            "ftp://x",
            "x",
            "http://",
            "http://u:s3cret@x",
            "http://x:s3cret",
            "http://x?y",
        ],
        "HOUKI_EGOV_TIMEOUT": ["0", "-1", "nan", "inf", "soon"],
        "HOUKI_EGOV_MAX_BYTES": ["0", "1.5", "50MB"],
        "HOUKI_EGOV_OFFLINE": ["true", "2"],
    }.items(),
)
def test_a_senseless_setting_stops_the_program_with_one_line(env, name, values):
    for value in values:
        with pytest.raises(ValueError, match=name) as raised:
            houki.read_settings({name: value}, 1)
        assert "s3cret" not in str(raised.value)
    done = subprocess.run(SERVER, env=env | {name: values[0]}, input=b"", capture_output=True)
    assert done.returncode == 2 and [
        name.encode() in line for line in done.stderr.splitlines()
    ] == [True]


def test_the_size_limit_and_directory_can_be_set(tools, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tools.configure(HOUKI_EGOV_FILES_DIR="here", HOUKI_EGOV_MAX_BYTES="10")
    assert str(tmp_path / "here") in tools.text()["note"]
    assert tools.text(save=True)["error"].endswith("（上限 10 B）")


@posix_only
def test_a_terminal_shows_progress(env):
    terminal, its_other_end = os.openpty()
    words = [*SERVER, "get_law_file", "民", "rtf", "--save"]
    subprocess.run(words, env=env, stdout=subprocess.DEVNULL, stderr=its_other_end, check=True)
    assert b"900 B / 900 B" in os.read(terminal, 1000)
    assert subprocess.run(words, env=env, capture_output=True).stderr == b""


# ==== Across an air gap ===========================================================================


def test_the_air_gap_from_end_to_end(env, egov, files, tmp_path):
    bare = [sys.executable, "-I", "-S", shutil.copy(MODULE, tmp_path)]
    calls = [
        ("get_law_file", "民法", "docx"),
        ("get_law_file", ASBESTOS, "xml", "--at", "2025-01-01"),
        ("get_law_file", ASBESTOS, "xml", "--at", "2026-02-01"),
        ("get_attachment", "戸籍法施行規則", "--src", "birth.pdf"),
    ]
    originals = [command(env, *call, "--save", program=bare)[1] for call in calls]
    status, report = command(env, "verify", program=bare)
    lines = [
        f"{hashlib.sha256(body).hexdigest()}  {name}\n"
        for name, body in sorted(on_disk(files).items())
    ]
    assert (status, report["ok"]) == (0, 4)
    assert report["digest"] == hashlib.sha256("".join(lines).encode()).hexdigest()
    served = subprocess.run(bare, env=env, input=b"", capture_output=True)
    assert served.returncode == 2 and b"pip install" in served.stderr
    version = subprocess.run([*bare, "--version"], env=env, capture_output=True).stdout
    assert version.split() == [b"houki-egov-mcp", houki.__version__.encode()]

    moved = files.rename(tmp_path / "moved")
    env |= {"HOUKI_EGOV_FILES_DIR": str(moved), "HOUKI_EGOV_OFFLINE": "1"}
    assert command(env, "verify", program=bare) == (0, report)
    egov.requests.clear()
    times = {path: path.stat().st_mtime_ns for path in [moved, *moved.rglob("*")]}

    with Client(SERVER, env) as server:

        def ask_for_all():
            return [
                server.call("get_law_file", law_name="民法", file_type="docx"),
                server.call("get_law_file", law_name=ASBESTOS, file_type="xml", at="2025-01-01"),
                server.call("get_law_file", law_name=ASBESTOS, file_type="xml", at="2026-02-01"),
                server.call(
                    "get_attachment", law_name="戸籍法施行規則", src="birth.pdf", save=False
                ),
            ]

        answers = ask_for_all()
        for original, answer in zip(originals, answers, strict=True):
            old, new = (json.dumps(str(path))[1:-1] for path in (files, moved))
            expected = json.loads(json.dumps(original).replace(old, new)) | {"offline": True}
            assert answer == expected | {"note": answer["note"]}
            assert answer["meta"]["retrieved_at"] in answer["note"]
        for name in ("民", CIVIL_CODE):
            assert server.call("get_law_file", law_name=name, file_type="docx") == answers[0]
        listed = server.call("list_attachments", law_name="戸籍法施行規則", query="出生")
        assert (listed["count"], listed["matched"]) == (1, 1) and "保存済み" in listed["note"]
        assert times == {path: path.stat().st_mtime_ns for path in [moved, *moved.rglob("*")]}

        flipped, garbled, _, deleted = (Path(answer["saved"]["path"]) for answer in answers)
        flipped.write_bytes(b"!" + flipped.read_bytes()[1:])
        deleted.unlink()
        (garbled := Path(f"{garbled}.receipt.json")).write_bytes(b"{")
        refused = ("SOURCE_UNAVAILABLE", False)
        assert list(map(outcome, ask_for_all())) == [refused, refused, (None, None), refused]
    (stray := moved / "stray.txt").write_bytes(b"?")
    status, report = command(env, "verify")
    assert (status, report["ok"]) == (1, 1) and not egov.requests
    damage = {"changed": flipped, "missing": deleted, "unreadable": garbled, "unrecorded": stray}
    assert all(
        report[kind] == [path.relative_to(moved).as_posix()] for kind, path in damage.items()
    )


def test_files_saved_in_format_1_still_open(tools, files):
    shutil.copytree(FIXTURES / "saved_format_1", files)  # never regenerate: users hold such files
    report, passed = houki.verify(files)
    assert passed and report["ok"] == 4
    tools.text("民", "docx", at="2026-08-01", save=True)
    tools.go_offline()
    for name, at in [("民法", {}), ("民", {"at": "2026-07-01"})]:
        assert tools.text(name, "docx", **at)["saved"]["law_revision_id"] == CIVIL_NOW
    assert tools.text("325M50010000016")["meta"]["repeal_date"] == "2020-12-01"
    assert saved_bytes(tools.attachment(FLAG_LAW)) == b"zip"
    (entry,) = tools.listing(FLAG_LAW, query="国旗")["attachments"]
    assert (entry["location"]["title"], entry["updated"]) == ("別記第一", UPDATED)
    assert saved_bytes(tools.attachment(FLAG_LAW, src=entry["file_name"])) == b"jpg"


def test_verify_fails_where_there_is_nothing(env, files):
    status, report = command(env, "verify")
    assert (status, report["ok"]) == (1, 0) and not files.exists()


def test_offline_answers_only_the_day_and_file_that_were_saved(tools):
    tools.text(at="2021-01-01", save=True)
    tools.text(at="2099-01-01", save=True)
    tools.attachment(src="a.jpg", save=True)
    tools.go_offline()
    for result in [
        tools.text(),
        tools.text("民", at="2021-01-02"),
        tools.text("民", "rtf", at="2021-01-01"),
    ]:
        assert outcome(result) == ("SOURCE_UNAVAILABLE", False)
        assert all(
            word in result["hint"] for word in ("民法", CIVIL_CODE, "xml", "2021-01-01", "save")
        )
    absent = [tools.attachment(src="b.pdf"), tools.attachment(), tools.listing(at="2024-04-01")]
    absent += [tools.listing("民法", at="2021-01-01"), tools.text("無い法"), tools.text("テスト法")]
    assert {outcome(result) for result in absent} == {("SOURCE_UNAVAILABLE", False)}
    assert tools.text("所基通")["code"] == "OUT_OF_SCOPE"


def test_offline_a_title_answers_only_if_a_file_was_saved_under_it(tools):
    tools.text("325M50010000016", save=True)
    tools.text("平成11年法律第127号", save=True)
    tools.text("石綿則", "rtf", save=True)
    tools.text(ASBESTOS, "docx", save=True)
    tools.go_offline()
    assert "325M50010000016" in tools.text("漁業法施行規則")["hint"]
    assert tools.text("325M50010000016")["meta"]["repeal_status"] == "Repeal"
    assert "saved" in tools.text("平成十一年法律第百二十七号") and "saved" in tools.text(
        ASBESTOS, "rtf"
    )


def test_saving_again_adds_to_the_receipt(tools):
    calls = [
        ("民法", {}),
        ("民", {"at": "2026-07-01"}),
        ("明治29年法律第89号", {"at": "2026-08-01"}),
    ]
    originals = [tools.text(name, **at, save=True) for name, at in calls * 2][3:]
    assert len(json.loads(receipt_of(originals[0]).read_bytes())["earlier"]) == 2
    tools.go_offline()
    for (name, at), original in zip(calls, originals, strict=True):
        assert tools.text(name, **at)["meta"] == original["meta"]


@each("damage", ["file", "no file", "receipt", "no receipt", "receipt, saved over", "folder"])
def test_offline_an_older_download_never_stands_in(either, tools, egov, damage):
    either(save=True)
    past = either(at="2024-05-01", save=True)
    egov.laws["LID1"].texts.append(Text("LID1_20250401_Z", listed=["./pict/a.jpg"]))
    tools.configure()
    latest = either(save=True)
    tools.go_offline()
    assert either()["saved"] == latest["saved"]
    path = receipt_of(latest) if "receipt" in damage else Path(latest["saved"]["path"])
    path.unlink() if damage.startswith("no") else path.write_bytes(b"damaged")
    if damage == "folder":
        shutil.rmtree(path.parent)
        path.parent.write_bytes(b"not a folder that can be listed")
    if damage == "receipt, saved over":
        tools.configure(HOUKI_EGOV_OFFLINE="0")
        for _ in range(2):
            either(at="2025-05-01", save=True)
        tools.go_offline()
        assert "saved" in either(at="2025-05-01")
    assert either()["code"] == "SOURCE_UNAVAILABLE"
    assert either(at="2024-05-01")["saved"] == past["saved"]


def test_offline_a_name_that_passed_to_another_law(tools, egov, monkeypatch):
    monkeypatch.setattr(houki, "timestamp", lambda: "2020-05-01T00:00:00.000Z")
    successor = egov.laws.pop("502M60000200047")
    tools.text("漁業法施行規則", save=True)
    monkeypatch.setattr(houki, "timestamp", lambda: "2021-05-01T00:00:00.000Z")
    egov.laws[successor.law_id] = successor
    tools.configure()
    receipt = receipt_of(tools.text("漁業法施行規則", save=True))
    tools.go_offline()
    assert tools.text("漁業法施行規則")["meta"]["law_id"] == successor.law_id
    receipt.write_bytes(b"damaged")
    result = tools.text("漁業法施行規則")
    assert result["code"] == "SOURCE_UNAVAILABLE" and receipt.parent.name in result["hint"]
    assert "saved" in tools.text("325M50010000016")


def test_offline_meta_and_file_are_of_one_revision(tools, egov, files):
    law = add_law(egov, listed=["a/x.pdf"])
    tools.attachment(law, src="x.pdf", save=True)
    egov.laws["LID9"].texts.append(Text("LID9_20230101_Z", listed=["a/x.pdf", "b/x.pdf"]))
    tools.configure()
    tools.attachment(law, src="a/x.pdf", save=True)
    (stray := files / "LID9_20240101_Z" / ".DS_Store").parent.mkdir()
    stray.write_bytes(b"")
    tools.go_offline()
    result = tools.attachment(law, src="x.pdf")
    assert result["meta"]["law_revision_id"] == Path(result["saved"]["path"]).parent.name


def test_offline_a_reused_file_name_answers_only_for_what_it_holds(tools, egov):
    law = add_law(egov, listed=["a/x.pdf", "b/x.pdf"])
    tools.attachment(law, src="a/x.pdf", save=True)
    tools.attachment(law, src="b/x.pdf", save=True)
    egov.script("/law_file", Reply(200, b"OLD"), Reply(200, b"NEW"))
    tools.text(at="2021-01-01", save=True)
    tools.text(save=True)
    tools.go_offline()
    assert saved_bytes(tools.attachment(law, src="b/x.pdf")) == content_of(
        "LID9_20200101_Z", "b/x.pdf"
    )
    assert saved_bytes(tools.text()) == b"NEW"
    lost = [tools.attachment(law, src="a/x.pdf"), tools.attachment(law, src="x.pdf")]
    assert {each["code"] for each in [*lost, tools.text(at="2021-01-01")]} == {"SOURCE_UNAVAILABLE"}


def test_offline_a_saved_zip(tools):
    original = tools.attachment(save=True)
    tools.go_offline()
    assert tools.attachment()["saved"] == original["saved"]
    assert (tools.listing()["count"], tools.listing()["zip_url"]) == (0, original["url"])


def test_property_a_garbled_receipt_is_never_believed(tools, files):
    receipt = receipt_of(tools.attachment(src="a.jpg", at="2024-04-01", save=True))
    tools.go_offline()
    whole, rng = receipt.read_bytes(), random.Random(5)
    for _ in range(300):
        garbled = bytearray(whole)
        garbled[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        receipt.write_bytes(garbled)
        assert not houki.verify(files)[1]
        assert tools.attachment(src="a.jpg", at="2024-04-01")["code"] == "SOURCE_UNAVAILABLE"
    reformatted = json.dumps(json.loads(whole), indent=1, sort_keys=True).replace("\n", "\r\n")
    receipt.write_bytes(reformatted.encode("utf-8-sig"))
    assert houki.verify(files)[1]


@posix_only
@each("linked", ["file", "receipt", "folder"])
def test_offline_and_verify_read_nothing_through_a_link(tools, files, tmp_path, linked):
    result = tools.text(save=True)
    path = {"file": Path(result["saved"]["path"]), "receipt": receipt_of(result)}.get(
        linked, files / CIVIL_NOW
    )
    path.symlink_to(path.rename(tmp_path / "outside"))
    tools.go_offline()
    assert tools.text()["code"] == "SOURCE_UNAVAILABLE" and not houki.verify(files)[1]


# ==== The audit ===================================================================================


def sections():
    """Yield each top-level statement of the module with the banner that it stands under."""
    source = MODULE.read_text(encoding="utf-8")
    banners = [re.match("# ==== (.*?) =", line) for line in source.splitlines()]
    for statement in ast.parse(source).body:
        above = [banner[1] for banner in banners[: statement.lineno] if banner]
        yield above[-1] if above else "Header", statement


def test_the_module_imports_only_the_standard_library_and_the_sdk():
    imported = set()
    for node in (node for _, statement in sections() for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names == {"mcp"}
    assert not imported & {"subprocess", "pickle", "marshal", "shelve", "ctypes", "importlib"}


def test_side_effects_stay_in_their_sections():
    writes = "mkdir|makedirs|rmdir|unlink|remove|rename|replace|touch|write.*|chmod|fsync|.*link_to"
    allowed = {
        r"eval|exec|compile|__import__|os\.(system|popen|exec.*|spawn.*|fork)|.*subprocess.*": (
            set()
        ),
        r"(socket|ssl|http|urllib)\..*|.*\.opener|.*(open|create)_connection|urlopen": {"HTTP"},
        rf"open|(?!os\.write$).*\.({writes})|(shutil|tempfile)\..*|os\.(open|scandir)": {"Files"},
        r".*\.open": {"HTTP", "Files"},
        r"os\.write|os\.environ|os\.getenv|print|sys\.std.*": {"Entry points"},
    }
    found = {pattern: set() for pattern in allowed}
    for section, statement in sections():
        nodes = list(ast.walk(statement))
        # str.replace takes two arguments, and Path.replace, which writes, takes one.
        harmless = [n.func for n in nodes if isinstance(n, ast.Call) and len(n.args) == 2]
        for node in nodes:
            name = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""
            if not (node in harmless and name.endswith(".replace") and name != "os.replace"):
                for pattern in (pattern for pattern in allowed if re.fullmatch(pattern, name)):
                    found[pattern].add(section)
    assert found == allowed


def test_the_module_reads_from_top_to_bottom():
    def defined(statement):
        targets = getattr(statement, "targets", [getattr(statement, "target", None)])
        return {getattr(statement, "name", None)} | {getattr(each, "id", None) for each in targets}

    statements = [statement for _, statement in sections()]
    for index, statement in enumerate(statements):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        later = set().union(*map(defined, statements[index + 1 :]))
        assert not {name.id for name in names} & (later - local)


def test_the_docstring_lists_every_host_and_variable():
    source = MODULE.read_text(encoding="utf-8")
    mentioned = set(re.findall(r"https?://[a-z.-]+|\b(?:HOUKI|XDG|SSL|HTTPS|NO)_[A-Z_]+", source))
    assert len(mentioned) > 5 and {each for each in mentioned if each not in houki.__doc__} == set()
