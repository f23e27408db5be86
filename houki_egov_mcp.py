"""houki-egov-mcp: Japanese law files from e-Gov 法令API v2, over MCP or on the command line.

This file is the whole product. It needs Python 3.11; only serving MCP needs the `mcp` SDK.
Read it from the top: nothing uses a name that is defined further down.

Contacts  one origin, https://laws.e-gov.go.jp or that of HOUKI_EGOV_BASE_URL, through the system's
          proxy if there is one. It sends GET for /laws, /law_data, /law_file and /attachment.
          With HOUKI_EGOV_OFFLINE=1 it contacts nothing.
Writes    only when asked to save, and only in <files directory>/<revision or law ID>/: the file,
          its <name>.receipt.json and, while saving, .<random>.part files (and .lock on Windows).
          The files directory is HOUKI_EGOV_FILES_DIR, else XDG_CACHE_HOME/houki-egov-mcp/files,
          else ~/.cache/houki-egov-mcp/files. Log lines go to standard error.
Reads     the files directory, the system's trusted certificates, and from the environment
          HOUKI_EGOV_BASE_URL, HOUKI_EGOV_FILES_DIR, HOUKI_EGOV_MAX_BYTES, HOUKI_EGOV_OFFLINE,
          HOUKI_EGOV_TIMEOUT and XDG_CACHE_HOME. The standard library also reads HOME (USERPROFILE
          on Windows), HTTPS_PROXY, HTTP_PROXY, NO_PROXY, SSL_CERT_FILE, SSL_CERT_DIR and
          SSLKEYLOGFILE. OTEL_* variables are hidden from the SDK.

The interface follows shuji-bonji/houki-egov-mcp v0.21.0.
出典：e-Gov法令検索（https://laws.e-gov.go.jp/）
"""

import argparse
import asyncio
import concurrent.futures
import email.utils
import errno
import gc
import gzip
import hashlib
import http.client
import io
import json
import logging.handlers
import os
import queue
import random
import re
import signal
import socket
import ssl
import string
import sys
import threading
import time
import unicodedata
import urllib.request
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, date, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar
from urllib.parse import quote, urlencode, urljoin, urlsplit
from xml.etree import ElementTree
from xml.parsers import expat

__version__ = "0.1.0"

NAME = "houki-egov-mcp"
T = TypeVar("T")
Json = dict[str, Any]
log = logging.getLogger(NAME)

# ==== Settings and limits =========================================================================

API = "https://laws.e-gov.go.jp/api/2"
TEXT_TYPES = ("xml", "json", "html", "rtf", "docx")
MIB = 1024 * 1024
SERVER_TIMEOUT = 50  # seconds; desktop clients give up at 60
COMMAND_TIMEOUT = 600  # a person at a terminal can wait, or press Ctrl-C
MAX_IN_FLIGHT = 4  # e-Gov is a shared public service
MAX_REDIRECTS = 5  # a mirror may need one or two
MAX_REPLY_BYTES = 256 * MIB  # decompressed; the largest real reply is 17 MB
MAX_HELD_BYTES = 8 * MIB  # of what is parsed in one piece; a full search page is about 1 MB
MAX_ERROR_CHARS = 2000  # of an error body; e-Gov's are one line
MAX_SEARCH_PAGES = 100  # the whole catalogue fills 10
MAX_XML_DEPTH = 1000  # real laws nest a few dozen deep
MAX_KEPT_BYTES = 128 * MIB  # read out of one law; the one with the most figures needs 5 MB
MAX_ARGUMENT_CHARS = 500  # the longest real title has 154
MAX_NAME_BYTES = 200  # file systems allow 255, and the receipt's suffix needs room
MAX_SUGGESTIONS = 10  # as specified
CLEAN_UP_SECONDS = 0.4  # for a stopped download to remove its files; four must fit in 2 s
CHUNK_BYTES = 256 * 1024  # few system calls, and little memory
CACHE_SECONDS = 600  # about one conversation; e-Gov sometimes corrects a published revision
CACHE_ENTRIES = 64  # in each of two caches; the largest entry is about 5 MB


@dataclass(frozen=True)
class Settings:
    base_url: str
    files_dir: Path
    timeout: float
    max_bytes: int
    offline: bool
    retry_pauses: tuple[float, ...] = (0.5, 1, 2)


def absolute(path: str) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))


def is_base_url(text: str) -> bool:
    url = urlsplit(text)
    is_plain = bool(re.fullmatch("[!-~]+", text)) and not re.search("[@?#]", text)
    return is_plain and url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0


def read_settings(environ: Mapping[str, str], default_timeout: float) -> Settings:
    """Raise ValueError naming a bad variable, but never its value, which may hold a password."""

    def read(name: str, default: object, expected: str, is_valid: Callable[[str], object]) -> str:
        with suppress(ValueError, RuntimeError, OSError):
            if is_valid(value := environ.get(name) or str(default)):
                return value
        raise ValueError(f"{name} の値を直してください（{expected}）")

    cache = Path(environ.get("XDG_CACHE_HOME") or "~/.cache", NAME, "files")
    url = read("HOUKI_EGOV_BASE_URL", API, "認証情報を含まない http か https の URL", is_base_url)
    files = read("HOUKI_EGOV_FILES_DIR", cache, "ディレクトリ", absolute)
    seconds = read("HOUKI_EGOV_TIMEOUT", default_timeout, "秒数", lambda x: 0 < float(x) <= 1e6)
    size = read("HOUKI_EGOV_MAX_BYTES", 50 * MIB, "バイト数", lambda x: int(x) > 0)
    offline = read("HOUKI_EGOV_OFFLINE", 0, "1 か 0", lambda x: x in ("0", "1"))
    return Settings(url.rstrip("/"), absolute(files), float(seconds), int(size), offline == "1")


# ==== Results =====================================================================================
# In JSON, a field that defaults to None is left out when it is None. Any other None is null.


@dataclass(frozen=True)
class Law:
    law_id: str
    title: str
    law_num: str
    repeal_status: str | None = None  # None while the law is in force
    repeal_date: str | None = None


@dataclass(frozen=True, kw_only=True)
class Meta(Law):
    retrieved_at: str
    url: str
    at: str | None
    law_revision_id: str | None = None


@dataclass(frozen=True)
class Action:
    action: str
    reason: str
    example: Json | None = None


@dataclass(frozen=True)
class Location:
    tag: str
    article: str | None = None
    title: str | None = None
    related_article: str | None = None
    amend_law_num: str | None = None


@dataclass(frozen=True)
class Saved:
    path: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class SavedText(Saved):
    file_name: str | None
    law_revision_id: str | None


@dataclass(frozen=True)
class SavedAttachment(Saved):
    response_content_type: str | None


@dataclass
class File:
    src: str | None  # None for the zip of all attachments
    file_name: str
    file_type: str
    content_type: str
    url: str
    location: Location | None
    updated: str | None = None
    subjects: list[str] | None = None


@dataclass(kw_only=True)
class Result:
    meta: Meta
    note: str
    next_actions: list[Action] | None = None
    offline: bool | None = None


@dataclass(kw_only=True)
class LawFileResult(Result):
    file_type: str
    content_type: str
    url: str
    saved: SavedText | None = None


@dataclass(kw_only=True)
class AttachmentResult(File, Result):
    kind: str
    saved: SavedAttachment | None = None


@dataclass(kw_only=True)
class ListResult(Result):
    count: int
    matched: int
    next_offset: int | None
    zip_url: str | None
    attachments: list[File]


@dataclass(eq=False)
class ToolError(Exception):
    """Every failure that a caller is told about."""

    code: str
    error: str
    hint: str | None = None
    next_actions: list[Action] | None = None
    retryable: bool = False
    detail: Json | None = None
    tool: str | None = None


def to_json(value: object, indent: int | None = None) -> str:
    """Return JSON that is valid UTF-8: a lone surrogate, which would kill the SDK, becomes "?"."""

    def as_object(instance: Any) -> Json:
        return {
            each.name: item
            for each in fields(instance)
            if (item := getattr(instance, each.name)) is not None or each.default is not None
        }

    text = json.dumps(value, default=as_object, ensure_ascii=False, indent=indent)
    return text.encode(errors="replace").decode()


def invalid_argument(path: str, message: str, error: str, hint: str, **detail: object) -> ToolError:
    issues = [{"path": path, "message": message}]
    return ToolError("INVALID_ARGUMENT", error, hint, detail={"issues": issues, **detail})


def unreadable(reason: str, retryable: bool = True) -> ToolError:
    hint = "時間をおいて呼び直してください。続くときは、プロキシや接続先の設定を確かめてください"
    error = f"e-Gov の応答を使えません: {reason}"
    return ToolError("SOURCE_API_ERROR", error, hint, retryable=retryable)


def elsewhere(tool: str, reason: str, **example: str) -> Action:
    """Suggest a tool that this server does not have."""
    return Action(tool, f"{reason}（別の MCP サーバーのツールです）", example)


def format_size(size: int) -> str:
    if size < 1024:
        return f"{size} B"
    return f"{size / 1024:.1f} KB" if size < MIB else f"{size / MIB:.1f} MB"


def format_some(items: list[str]) -> str:
    return ", ".join(items[:MAX_SUGGESTIONS]) + (" …" if len(items) > MAX_SUGGESTIONS else "")


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass(frozen=True)
class Call:
    """One tool call with checked arguments, which results and errors quote back."""

    tool: str
    given: Json
    deadline: float  # on the event loop's clock
    progress: Callable[[int, int | None], object]  # told the bytes so far and the total, if known
    law_name: str
    at: str | None = None
    file_type: str = ""
    src: str = ""
    save: bool = False
    query: str = ""
    offset: int = 0
    limit: int = 50

    def repeated(self, reason: str, **changes: str) -> Action:
        return Action(self.tool, reason, self.given | changes)

    def continued(self, tool: str, reason: str, **arguments: str) -> Action:
        """Suggest another tool of this server, for the same law and day."""
        day = {"at": self.at} if self.at else {}
        return Action(tool, reason, {"law_name": self.law_name} | arguments | day)


# ==== Names =======================================================================================

# Law ID, number, title, abbreviations. Titles are not keys: only e-Gov knows renames and repeals.
TABLE = """\
340AC0000000033 昭和四十年法律第三十三号 所得税法 所法
340CO0000000096 昭和四十年政令第九十六号 所得税法施行令 所令
340M50000040011 昭和四十年大蔵省令第十一号 所得税法施行規則 所規
340AC0000000034 昭和四十年法律第三十四号 法人税法 法法
340CO0000000097 昭和四十年政令第九十七号 法人税法施行令 法税令
340M50000040012 昭和四十年大蔵省令第十二号 法人税法施行規則 法税則
363AC0000000108 昭和六十三年法律第百八号 消費税法 消法
363CO0000000360 昭和六十三年政令第三百六十号 消費税法施行令 消令
363M50000040053 昭和六十三年大蔵省令第五十三号 消費税法施行規則 消規
332AC0000000026 昭和三十二年法律第二十六号 租税特別措置法 措法 租特
332CO0000000043 昭和三十二年政令第四十三号 租税特別措置法施行令 措令
332M50000040015 昭和三十二年大蔵省令第十五号 租税特別措置法施行規則 措規
325AC0000000073 昭和二十五年法律第七十三号 相続税法 相法
325CO0000000071 昭和二十五年政令第七十一号 相続税法施行令 相令
325M50000040017 昭和二十五年大蔵省令第十七号 相続税法施行規則 相規
337AC0000000066 昭和三十七年法律第六十六号 国税通則法 通法
337CO0000000135 昭和三十七年政令第百三十五号 国税通則法施行令 通令
334AC0000000147 昭和三十四年法律第百四十七号 国税徴収法 徴法
342AC0000000023 昭和四十二年法律第二十三号 印紙税法 印法
342CO0000000108 昭和四十二年政令第百八号 印紙税法施行令 印令
342AC0000000035 昭和四十二年法律第三十五号 登録免許税法 登免
410AC0000000025 平成十年法律第二十五号 電子計算機を使用して作成する国税関係帳簿書類の保存方法等の特例に関する法律 電帳法 電子帳簿保存法
325AC0000000226 昭和二十五年法律第二百二十六号 地方税法 地税
325CO0000000245 昭和二十五年政令第二百四十五号 地方税法施行令 地税令
322AC0000000049 昭和二十二年法律第四十九号 労働基準法 労基法 労基
322M40000100023 昭和二十二年厚生省令第二十三号 労働基準法施行規則 労基則
419AC0000000128 平成十九年法律第百二十八号 労働契約法 労契法 労契
324AC0000000174 昭和二十四年法律第百七十四号 労働組合法 労組法
321AC0000000025 昭和二十一年法律第二十五号 労働関係調整法 労調法 労調
347AC0000000057 昭和四十七年法律第五十七号 労働安全衛生法 安衛法 安衛
347M50002000032 昭和四十七年労働省令第三十二号 労働安全衛生規則 安衛則
360AC0000000088 昭和六十年法律第八十八号 労働者派遣事業の適正な運営の確保及び派遣労働者の保護等に関する法律 派遣法 労働者派遣法
322AC0000000141 昭和二十二年法律第百四十一号 職業安定法 職安法
349AC0000000116 昭和四十九年法律第百十六号 雇用保険法 雇保法 雇保
322AC0000000050 昭和二十二年法律第五十号 労働者災害補償保険法 労災法
344AC0000000084 昭和四十四年法律第八十四号 労働保険の保険料の徴収等に関する法律 労働保険徴収法
211AC0000000070 大正十一年法律第七十号 健康保険法 健保法 健保
329AC0000000115 昭和二十九年法律第百十五号 厚生年金保険法 厚年法 厚年
334AC0000000141 昭和三十四年法律第百四十一号 国民年金法 国年法 国年
333AC0000000192 昭和三十三年法律第百九十二号 国民健康保険法 国保法 国保
409AC0000000123 平成九年法律第百二十三号 介護保険法 介保法 介保
403AC0000000076 平成三年法律第七十六号 育児休業、介護休業等育児又は家族介護を行う労働者の福祉に関する法律 育介法 育児介護休業法 育介
347AC0000000113 昭和四十七年法律第百十三号 雇用の分野における男女の均等な機会及び待遇の確保等に関する法律 均等法 男女雇用機会均等法
405AC0000000076 平成五年法律第七十六号 短時間労働者及び有期雇用労働者の雇用管理の改善等に関する法律 パート法 パートタイム・有期雇用労働法
346AC0000000068 昭和四十六年法律第六十八号 高年齢者等の雇用の安定等に関する法律 高年法 高齢者雇用安定法
335AC0000000123 昭和三十五年法律第百二十三号 障害者の雇用の促進等に関する法律 障害者雇用促進法
350AC0000000028 昭和五十年法律第二十八号 作業環境測定法 作環法
334AC0000000137 昭和三十四年法律第百三十七号 最低賃金法 最賃法
351AC0000000034 昭和五十一年法律第三十四号 賃金の支払の確保等に関する法律 賃確法
343AC1000000089 昭和四十三年法律第八十九号 社会保険労務士法 社労士法
505AC0000000025 令和五年法律第二十五号 特定受託事業者に係る取引の適正化等に関する法律 フリーランス新法 フリーランス保護新法 特定受託事業者保護法 フリーランス法
338M50000040059 昭和三十八年大蔵省令第五十九号 財務諸表等の用語、様式及び作成方法に関する規則 財規 財務諸表等規則
351M50000040028 昭和五十一年大蔵省令第二十八号 連結財務諸表の用語、様式及び作成方法に関する規則 連結財規
417AC0000000086 平成十七年法律第八十六号 会社法 会社
418M60000010012 平成十八年法務省令第十二号 会社法施行規則 会社規
417AC0000000087 平成十七年法律第八十七号 会社法の施行に伴う関係法律の整備等に関する法律 会社整備
132AC0000000048 明治三十二年法律第四十八号 商法 商
338AC0000000125 昭和三十八年法律第百二十五号 商業登記法 商登法
339M50000010023 昭和三十九年法務省令第二十三号 商業登記規則 商登則
323AC0000000025 昭和二十三年法律第二十五号 金融商品取引法 金商法 金商
322AC0000000054 昭和二十二年法律第五十四号 昭和二十二年法律第五十四号（私的独占の禁止及び公正取引の確保に関する法律） 独禁法 独占禁止法
331AC0000000120 昭和三十一年法律第百二十号 製造委託等に係る中小受託事業者に対する代金の支払の遅延等の防止に関する法律 下請法 下請代金支払遅延等防止法 取適法
405AC0000000047 平成五年法律第四十七号 不正競争防止法 不競法
351AC0000000057 昭和五十一年法律第五十七号 特定商取引に関する法律 特商法 特定商取引法
336AC0000000159 昭和三十六年法律第百五十九号 割賦販売法 割販法
412AC0000000061 平成十二年法律第六十一号 消費者契約法 消契法
337AC0000000134 昭和三十七年法律第百三十四号 不当景品類及び不当表示防止法 景表法 景品表示法
348AC0000000031 昭和四十八年法律第三十一号 消費生活用製品安全法 消安法
334AC0000000123 昭和三十四年法律第百二十三号 実用新案法 実案法
360AC0000000043 昭和六十年法律第四十三号 半導体集積回路の回路配置に関する法律 半導体回路配置法
412AC0000000102 平成十二年法律第百二号 電子署名及び認証業務に関する法律 電子署名法
429AC0000000064 平成二十九年法律第六十四号 電子委任状の普及の促進に関する法律 電子委任状法
421AC0000000059 平成二十一年法律第五十九号 資金決済に関する法律 資金決済法
419AC0000000022 平成十九年法律第二十二号 犯罪による収益の移転防止に関する法律 犯収法 犯罪収益移転防止法
129AC0000000089 明治二十九年法律第八十九号 民法 民
408AC0000000109 平成八年法律第百九号 民事訴訟法 民訴 民訴法
354AC0000000004 昭和五十四年法律第四号 民事執行法 民執 民執法
401AC0000000091 平成元年法律第九十一号 民事保全法 民保 民保法
326AC1000000222 昭和二十六年法律第二百二十二号 民事調停法 民調
416AC0000000075 平成十六年法律第七十五号 破産法 破
411AC0000000225 平成十一年法律第二百二十五号 民事再生法 民再
414AC0000000154 平成十四年法律第百五十四号 会社更生法 会更
337AC0000000069 昭和三十七年法律第六十九号 建物の区分所有等に関する法律 区分所有法
416AC0000000123 平成十六年法律第百二十三号 不動産登記法 不登 不登法
417M60000010018 平成十七年法務省令第十八号 不動産登記規則 不登則
342AC0000000081 昭和四十二年法律第八十一号 住民基本台帳法 住民台帳法 住基法
423AC0000000052 平成二十三年法律第五十二号 家事事件手続法 家事法
415AC0000000109 平成十五年法律第百九号 人事訴訟法 人訴
132AC1000000040 明治三十二年法律第四十号 明治三十二年法律第四十号（失火ノ責任ニ関スル法律） 失火責任法
406AC0000000085 平成六年法律第八十五号 製造物責任法 PL法
321CONSTITUTION 昭和二十一年憲法 日本国憲法 憲 憲法
322AC0000000067 昭和二十二年法律第六十七号 地方自治法 地自法 地自
325AC0000000261 昭和二十五年法律第二百六十一号 地方公務員法 地公法 地公
322AC0000000120 昭和二十二年法律第百二十号 国家公務員法 国公法 国公
405AC0000000088 平成五年法律第八十八号 行政手続法 行手法 行手
337AC0000000139 昭和三十七年法律第百三十九号 行政事件訴訟法 行訴法 行訴
426AC0000000068 平成二十六年法律第六十八号 行政不服審査法 行不法 行不 行審法
322AC0000000125 昭和二十二年法律第百二十五号 国家賠償法 国賠法
411AC0000000042 平成十一年法律第四十二号 行政機関の保有する情報の公開に関する法律 情報公開法
415AC0000000057 平成十五年法律第五十七号 個人情報の保護に関する法律 個情法 個人情報保護法
425AC0000000027 平成二十五年法律第二十七号 行政手続における特定の個人を識別するための番号の利用等に関する法律 マイナンバー法 番号法
140AC0000000045 明治四十年法律第四十五号 刑法 刑
323AC0000000131 昭和二十三年法律第百三十一号 刑事訴訟法 刑訴 刑訴法
323AC0000000039 昭和二十三年法律第三十九号 軽犯罪法 軽犯
335AC0000000105 昭和三十五年法律第百五号 道路交通法 道交法 道交
326AC0000000183 昭和二十六年法律第百八十三号 道路運送法 道運法 道運
325AC0000000201 昭和二十五年法律第二百一号 建築基準法 建基法 建基
327AC1000000176 昭和二十七年法律第百七十六号 宅地建物取引業法 宅建業法
343AC0000000100 昭和四十三年法律第百号 都市計画法 都計法
349AC1000000092 昭和四十九年法律第九十二号 国土利用計画法 国土利用法
322AC0000000233 昭和二十二年法律第二百三十三号 食品衛生法 食衛法 食衛
335AC0000000145 昭和三十五年法律第百四十五号 医薬品、医療機器等の品質、有効性及び安全性の確保等に関する法律 薬機法
325AC1000000197 昭和二十五年法律第百九十七号 司法書士法 司書法
326AC1000000004 昭和二十六年法律第四号 行政書士法 行書法
323AC0000000122 昭和二十三年法律第百二十二号 風俗営業等の規制及び業務の適正化等に関する法律 風営法
343AC0000000097 昭和四十三年法律第九十七号 大気汚染防止法 大防法
345AC0000000138 昭和四十五年法律第百三十八号 水質汚濁防止法 水濁法
345AC0000000137 昭和四十五年法律第百三十七号 廃棄物の処理及び清掃に関する法律 廃掃法
359AC0000000086 昭和五十九年法律第八十六号 電気通信事業法 電通事業法
413AC0000000137 平成十三年法律第百三十七号 特定電気通信による情報の流通によって発生する権利侵害等への対処に関する法律 プロ責法 プロバイダ責任制限法 特定電気通信役務提供者の損害賠償責任の制限及び発信者情報の開示に関する法律 情プラ法
411AC0000000128 平成十一年法律第百二十八号 不正アクセス行為の禁止等に関する法律 不正アクセス禁止法
414AC0100000026 平成十四年法律第二十六号 特定電子メールの送信の適正化等に関する法律 特電法 特定電子メール法
420AC1000000079 平成二十年法律第七十九号 青少年が安全に安心してインターネットを利用できる環境の整備等に関する法律 青少年ネット環境整備法
409AC0000000110 平成九年法律第百十号 内国税の適正な課税の確保を図るための国外送金等に係る調書の提出等に関する法律 国外送金調書法
414AC0000000153 平成十四年法律第百五十三号 電子署名等に係る地方公共団体情報システム機構の認証業務に関する法律 公的個人認証法 JPKI法
414AC0000000151 平成十四年法律第百五十一号 情報通信技術を活用した行政の推進等に関する法律 デジ手続法 デジタル手続法 行政手続オンライン化法
503AC0000000036 令和三年法律第三十六号 デジタル庁設置法 デジ庁設置法
325CO0000000338 昭和二十五年政令第三百三十八号 建築基準法施行令 建基令
"""  # noqa: E501

# The National Tax Agency's circulars, which are not on e-Gov.
TAX_CIRCULARS = """
消基通 消費税法基本通達 所基通 所得税基本通達 法基通 法人税基本通達 相基通 相続税法基本通達
通基通 国税通則法基本通達 徴基通 国税徴収法基本通達 印基通 印紙税法基本通達
措通 措置法通達 租税特別措置法関係通達 電帳法取通 電帳法取扱通達 電子帳簿保存法取扱通達
""".split()

ABBREVIATIONS = {
    abbreviation: Law(law_id, title, law_num)
    for law_id, law_num, title, *abbreviations in map(str.split, TABLE.splitlines())
    for abbreviation in abbreviations
}

NAME_FORMS = (
    "題名（民法）、略称（労基法）、法令番号（平成11年法律第127号）、"
    "法令 ID（411AC0000000127）のどれか 1 つ"
)
LAW_ID = re.compile("[1-5][0-9]{2}[0-9A-Z]{12}")
ERA_YEAR = re.compile("(?:明治|大正|昭和|平成|令和)[元0-9〇一二三四五六七八九十]+年")
NUMBER_AND_TITLE = re.compile(rf"^{ERA_YEAR.pattern}[^(]*[号令]\((.+)\)$")  # some old laws' titles
TITLE_AND_NUMBER = re.compile(rf"(.+)\(({ERA_YEAR.pattern}[^()]*)\)")  # how laws are cited
INVISIBLE = re.compile(r"[\s\u00ad\u200b-\u200f\u2060\ufeff]")
RULE_NUMBER = re.compile("(?<=人事院規則)[-0-9]+")  # 九―三四: kanji with no units
KANJI_DIGITS = "〇一二三四五六七八九"
KANJI_UNITS = {"千": 1000, "百": 100, "十": 10}
KANJI_NUMERAL = re.compile(f"[0-9]{{0,4}}[{KANJI_DIGITS}十百千][0-9{KANJI_DIGITS}十百千]{{0,11}}")
TO_KANJI = str.maketrans("0123456789", KANJI_DIGITS)
# What NFKC leaves: dashes, and the radicals that text copied from a PDF has in place of kanji.
LOOK_ALIKES = str.maketrans("‐‑–—―−⺠⻄⻑⻘⻝⻣⻨⻩⻫⻭", "------民西長青食骨麦黄斉歯")
FULL_WIDTH = {code: code + 0xFEE0 for code in range(ord("!"), ord("~") + 1)} | {ord("-"): ord("―")}


def normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(LOOK_ALIKES)


def fold(name: str) -> str:
    """Return the form in which names are compared, without what typing and pasting vary."""
    name = INVISIBLE.sub("", normalize(name))
    return RULE_NUMBER.sub(lambda number: number[0].translate(TO_KANJI), name.strip("「」『』"))


def respell(name: str) -> str:
    """Return a name as e-Gov writes it: ＪＩＳ法, 人事院規則九―八, ｅ－文書法, 刑法　抄."""
    name = re.sub("(?<=[a-z])-", "－", fold(name)).translate(FULL_WIDTH)
    return re.sub("(?=抄）?$)", "　", name)


def with_digits(text: str) -> str:
    """Turn kanji numerals into digits: 百二十七, 一二七 and 百2十7 all become 127."""

    def value(numeral: re.Match[str]) -> str:
        total = digits = 0
        for kanji in numeral[0].translate(TO_KANJI):
            if kanji in KANJI_UNITS:
                total, digits = total + (digits or 1) * KANJI_UNITS[kanji], 0
            else:
                digits = digits * 10 + KANJI_DIGITS.index(kanji)
        return str(total + digits)

    return KANJI_NUMERAL.sub(value, text)


def with_units(digits: re.Match[str]) -> str:
    """Write up to four digits with kanji units: 107 becomes 百7, and 27 becomes 2十7."""
    places = zip(digits[0].zfill(4), [*KANJI_UNITS, ""], strict=True)
    return "".join(unit if unit and n == "1" else n + unit for n, unit in places if n != "0")


def as_law_number(name: str) -> str | None:
    """Spell what may be a law number as e-Gov does: 平成11年法律127号 gains 第 and kanji."""
    if not ERA_YEAR.match(fold(name)):
        return None
    number = re.sub("(?<=^..)1年", "元年", with_digits(fold(name)))
    number = re.sub("(?<=年)[0-9]+月[0-9]+日(?=.+号$)", "", number)  # the day of promulgation
    number = re.sub("(?<=[律令則])(?=[0-9]+号)", "第", number)
    return respell(re.sub("[0-9]{1,4}(?=[年月日号])", with_units, number).translate(TO_KANJI))


def look_up(name: str) -> Law | None:
    """Return the table's law for an abbreviation, and refuse a tax circular."""
    if fold(name) in TAX_CIRCULARS:
        raise ToolError(
            "OUT_OF_SCOPE",
            f"{name.strip()} は国税庁の通達で、e-Gov にはありません",
            "houki-nta の MCP サーバーで引いてください",
            [elsewhere("delegate_to_mcp", "通達は houki-nta の管轄です", mcp="houki-nta")],
        )
    return ABBREVIATIONS.get(fold(name))


Hits = dict[Law, list[str]]  # what a search found, each law with e-Gov's abbreviations for it


def law_from(info: Json) -> Law:
    """Read a law from the merged fields of e-Gov's law_info and revision_info."""
    status = info.get("repeal_status") or "None"
    repeal = () if status == "None" else (status, info.get("repeal_date") or None)
    match info:
        case {"law_id": str(law_id), "law_title": str(title), "law_num": str(law_num)} if law_id:
            return Law(law_id, title, law_num, *repeal)
    raise unreadable("法令 ID・題名・法令番号が揃っていません")


def check_revision(law: Law, revision_id: str) -> None:
    """Refuse a reply that says it is about another law, as a confused proxy or mirror may send."""
    if LAW_ID.match(revision_id) and not revision_id.startswith(law.law_id):
        raise unreadable(f"{law.law_id} を求めましたが、別の法令（{revision_id}）が届きました")


def best_matches(name: str, hits: Hits) -> list[Law]:
    """Return the laws of the best kind of match: title, title in brackets, abbreviation."""
    name = fold(name)
    return (
        [law for law in hits if fold(law.title) == name]
        or [law for law in hits if NUMBER_AND_TITLE.findall(fold(law.title)) == [name]]
        or [law for law in hits if name in map(fold, hits[law])]
    )


def search_action(call: Call) -> Action:
    return elsewhere("search_law", "キーワードで法令を探せます", keyword=call.law_name)


def revisions_action(call: Call) -> Action:
    return elsewhere("get_law_revisions", "改正の履歴を確かめられます", law_name=call.law_name)


def choose_law(call: Call, matches: list[Law], hits: Hits) -> Law:
    """Return the one best of the equal `matches` among `hits`, or raise. Never guess."""
    laws = [law for law in matches if not law.repeal_status] or matches
    if len(laws) == 1:
        return laws[0]
    name = call.law_name.strip()
    if laws:
        error = f"同じ名前の法令が {len(laws)} 件あり、1 つに決められません: {name}"
        labels = [f"{law.title}（{law.law_num}、{law.law_id}）" for law in laws]
        hint = f"法令 ID を law_name に渡してください。候補: {', '.join(labels)}"
        actions = [
            call.repeated(f"{law.title}（{law.law_num}）を指定します", law_name=law.law_id)
            for law in laws[:MAX_SUGGESTIONS]
        ]
    elif hits:
        error = f"完全一致する法令名がありません: {name}（部分一致 {len(hits)} 件）"
        titles = [law.title for law in hits][:5]
        hint = f"題名を略さずに渡してください。候補: {', '.join(titles)}"
        actions = [call.repeated("この題名で呼び直せます", law_name=title) for title in titles]
        actions.append(search_action(call))
    else:
        error = f"法令が見つかりません: {name}"
        hint = f"law_name には、{NAME_FORMS}だけを渡してください"
        resolve = elsewhere("resolve_abbreviation", "略称を確かめられます", abbr=call.law_name)
        actions = [resolve, search_action(call)]
    if call.at:
        hint += f"。{call.at} の時点には、その法令がまだ無かった可能性もあります"
    raise ToolError("LAW_NOT_FOUND", error, hint, actions)


# ==== Figures =====================================================================================

# Each kind of appendix, with the child element that holds its title.
APPENDICES = {
    "Appdx": "ArithFormulaNum",
    "AppdxFig": "AppdxFigTitle",
    "AppdxFormat": "AppdxFormatTitle",
    "AppdxNote": "AppdxNoteTitle",
    "AppdxStyle": "AppdxStyleTitle",
    "AppdxTable": "AppdxTableTitle",
    "SupplProvisionAppdx": "ArithFormulaNum",
    "SupplProvisionAppdxStyle": "SupplProvisionAppdxStyleTitle",
    "SupplProvisionAppdxTable": "SupplProvisionAppdxTableTitle",
}
PLACES = {*APPENDICES, "Article", "SupplProvision"}
HEADINGS = {*APPENDICES.values(), "RelatedArticleNum", "ArticleTitle", "ArticleCaption"}
LAW_FIELDS = {"law_id", "law_num", "law_revision_id", "law_title", "repeal_status", "repeal_date"}
TEXTS = {*HEADINGS, *LAW_FIELDS, "src", "updated", "Rt"}
# A listed file is an attached_file in recorded replies, and an item in the OpenAPI schema.
WATCHED = {*PLACES, *TEXTS, "Fig", "attached_file", "item", "law_data_response"}

CITATION = re.compile("(.*?)第([0-9]+)条((?:[のノ][0-9]+)*)")
ANOTHER_TEXT = re.compile(r"(?:(?<!本)則|[法律令]|条約|協定)(?:\([^()]*号\))?$")  # 附則, 法 …
UP_TO = re.compile("から|ないし|乃至|[-~〜]")
SAME_LIST = re.compile(f"(?:[第0-9項号の、,・ ]|及び|並びに|又は|まで|{UP_TO.pattern})*")
FILLER = re.compile("別記|(?<![0-9条項号])の|の(?![0-9])")  # not the の of 第30条の2


def base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def search_form(text: str) -> str:
    """Return the form in which a query is compared: 別記第三十号様式 becomes 第30号様式."""
    return FILLER.sub("", with_digits(fold(text)))


def cited_articles(heading: str, captions: dict[str, str]) -> Iterator[str]:
    """Yield the numbers (30_2) of the main provision's articles that a heading cites.

    The words that lead up to a citation say whose it is. In a list or range, it is the same as the
    one before: in 附則第二条、第三条 both are of the 附則.
    """
    heading = with_digits(normalize(heading[:MAX_ARGUMENT_CHARS]))
    is_ours, previous = True, ""
    for lead, number, branches in CITATION.findall(heading):
        article = number + branches.replace("の", "_").replace("ノ", "_")
        if not SAME_LIST.fullmatch(lead):
            is_ours = not ANOTHER_TEXT.search(lead)
        elif is_ours and UP_TO.search(lead) and previous in captions and article in captions:
            articles = list(captions)  # a range: yield all before its last article
            yield from articles[articles.index(previous) : articles.index(article)]
        if is_ours:
            yield article
        previous = article


@dataclass
class Attachment:
    src: str
    name_is_unique: bool  # no other attachment of the revision has this file name
    updated: str | None
    location: Location | None
    subjects: list[str]

    @cached_property
    def file_name(self) -> str:
        return base_name(self.src)

    @cached_property
    def searchable(self) -> str:
        headings = [self.location.title, self.location.related_article] if self.location else []
        texts = [self.file_name, *headings, *self.subjects]
        return "\n".join(search_form(text) for text in texts if text)


@dataclass(frozen=True)
class Revision:
    """One version of a law, with its attachments by src."""

    law: Law
    revision_id: str
    retrieved_at: str
    attachments: dict[str, Attachment]
    has_zip: bool  # whether e-Gov has any attachment; offline, `attachments` may hold fewer
    empty_figures: int = 0  # those in the text for which e-Gov holds no file


@dataclass(eq=False)
class Place:
    """An element that gives its location to the figures inside it."""

    tag: str
    num: str | None = None
    amend_law_num: str | None = None
    headings: dict[str, str] = field(default_factory=dict)

    def describe(self, captions: dict[str, str]) -> tuple[Location, list[str]]:
        """Return the location and subjects, given the main provision's captions by article."""
        location = Location(self.tag, amend_law_num=self.amend_law_num)
        if self.tag == "Article":
            title = self.headings.get("ArticleTitle", "") + self.headings.get("ArticleCaption", "")
            return replace(location, article=self.num, title=title or None), []
        if self.tag not in APPENDICES:
            return location, []
        title = self.headings.get(APPENDICES[self.tag], "")
        related = self.headings.get("RelatedArticleNum", "")
        cited = [*cited_articles(title, captions), *cited_articles(related, captions)]
        subjects = list(dict.fromkeys(filter(None, map(captions.get, cited))))
        return replace(location, title=title or None, related_article=related or None), subjects


class LawDataReader:
    """Reads a /law_data reply as it streams past, keeping only what the attachment list needs."""

    def __init__(self) -> None:
        self.info: dict[str, str] = {}  # the fields of law_info and revision_info
        self.listed: dict[str, str | None] = {}  # src: updated, from attached_files_info
        self.entry: dict[str, str] = {}  # the fields of the listed file that is being read
        self.figures: dict[str, Place] = {}  # src: its first place in the text
        self.captions: dict[str, str] = {}  # article number: caption, in the main provision
        self.path = ["(document)"]  # the open elements
        self.places = [Place("Law")]  # the open PLACES
        self.texts: list[list[str]] = []  # the open TEXTS
        self.empty_figures = self.kept_bytes = 0
        self.is_complete = False
        self.parser = expat.ParserCreate()

    def keep(self, text: str) -> str:
        self.kept_bytes += 4 * len(text) + 400  # a string at its widest, and the objects around it
        if self.kept_bytes > MAX_KEPT_BYTES:
            raise unreadable("見出しや図が多すぎます")
        return text

    def add_text(self, text: str) -> None:
        self.texts[-1].append(self.keep(text))

    def end_text(self, tag: str) -> None:
        text = "".join(self.texts.pop())
        if not self.texts:
            self.parser.CharacterDataHandler = None  # most of a law's text never reaches Python
        elif tag != "Rt":
            self.add_text(text)
        if self.path[-1] in PLACES:
            self.places[-1].headings.setdefault(tag, " ".join(text.split()))
        elif self.path[-1] in ("law_info", "revision_info"):
            self.info[tag] = text.strip()
        elif "attached_files" in self.path:
            self.entry[tag] = text.strip()

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self.path.append(tag)
        if tag not in WATCHED:
            return
        if tag in TEXTS:
            self.texts.append([])
            self.parser.CharacterDataHandler = self.add_text
        elif tag in PLACES:
            amendment = attributes.get("AmendLawNum") or self.places[-1].amend_law_num or ""
            number = attributes.get("Num", "")
            self.places.append(Place(tag, self.keep(number) or None, self.keep(amendment) or None))
        elif tag == "Fig" and (src := attributes.get("src", "").strip()):
            self.figures.setdefault(self.keep(src), self.places[-1])
        elif tag == "Fig":
            self.empty_figures += 1

    def end(self, tag: str) -> None:
        self.path.pop()
        if tag not in WATCHED:
            return
        if tag in TEXTS:
            self.end_text(tag)
        elif tag in PLACES:
            place = self.places.pop()
            is_main = "MainProvision" in self.path and "NewProvision" not in self.path
            if tag == "Article" and place.num and is_main and len(self.places) == 1:
                self.captions.setdefault(place.num, place.headings.get("ArticleCaption", ""))
        elif self.path[-1] == "attached_files":
            if self.entry.get("src"):
                self.listed.setdefault(self.entry["src"], self.entry.get("updated") or None)
            self.entry = {}
        elif self.path[-1] == "(document)":
            self.is_complete = tag == "law_data_response"

    def parse(self, chunks: Iterable[bytes]) -> None:
        def refuse(*_: object) -> NoReturn:
            raise unreadable("法令データの XML ではありません")

        self.parser.StartElementHandler, self.parser.EndElementHandler = self.start, self.end
        self.parser.StartDoctypeDeclHandler = refuse  # so no entity is ever expanded
        size = 0
        try:
            for chunk in chunks:
                self.parser.Parse(chunk)
                size += len(chunk)
                unparsed = size - self.parser.CurrentByteIndex
                if len(self.path) > MAX_XML_DEPTH or unparsed > MAX_HELD_BYTES:
                    raise unreadable("XML の入れ子が深すぎるか、タグが長すぎます")
            self.parser.Parse(b"", True)
        except (expat.ExpatError, LookupError, ValueError):  # the last two: an unusable encoding
            refuse()
        if not self.is_complete:
            refuse()

    def read(self, law: Law, chunks: Iterable[bytes]) -> Revision:
        self.parse(chunks)
        if not (revision_id := self.info.get("law_revision_id")):
            raise unreadable("法令履歴 ID がありません", retryable=False)
        check_revision(law, revision_id)
        known = {"law_title": law.title, "law_num": law.law_num}
        law = law_from(known | self.info | {"law_id": law.law_id})
        described = {place: place.describe(self.captions) for place in set(self.figures.values())}
        names = {src: base_name(src) for src in [*self.listed, *self.figures]}
        uses, files = Counter(names.values()), {}
        for src, name in names.items():
            location, subjects = described[self.figures[src]] if src in self.figures else (None, [])
            files[src] = Attachment(src, uses[name] == 1, self.listed.get(src), location, subjects)
        return Revision(law, revision_id, timestamp(), files, bool(files), self.empty_figures)


# ==== HTTP ========================================================================================
# urllib blocks, so each attempt runs in a thread of its own while the event loop keeps the queue,
# the pauses and the deadline. A socket timeout would not do: it restarts with every byte.


class Worker(threading.Thread, Generic[T]):
    """A thread for one attempt, which can be stopped from outside by shutting its socket."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(daemon=True)  # a name lookup cannot be stopped, and must not delay exit
        self.work = work
        self.future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.socket: socket.socket | None = None
        self.stopped = False

    def run(self) -> None:
        try:
            self.future.set_result(self.work())
        except Exception as error:
            self.future.set_exception(error)

    def stop(self) -> None:
        self.stopped = True
        if self.socket:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)

    def wait_for_clean_up(self) -> None:
        if self.socket:  # before that, it has written nothing
            self.join(CLEAN_UP_SECONDS)

    async def result(self) -> T:
        self.future.set_running_or_notify_cancel()
        self.start()
        try:
            return await asyncio.wrap_future(self.future)
        except asyncio.CancelledError:
            self.stop()
            await asyncio.to_thread(self.wait_for_clean_up)
            raise


def stop_workers() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, Worker):
            thread.stop()
            thread.wait_for_clean_up()


def raise_if_stopped() -> None:
    if isinstance(worker := threading.current_thread(), Worker) and worker.stopped:
        raise concurrent.futures.CancelledError


class Transient(ToolError):
    """A failure that the next attempt may not meet."""

    retry_after: float | None = None


class Reply(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        if isinstance(worker := threading.current_thread(), Worker):
            worker.socket = sock
        raise_if_stopped()

    def chunks(self, limit: int | None = None) -> Iterator[bytes]:
        """Yield the decompressed body. If this ends without raising, the body was whole.

        A compressed body always has a limit, since a small one can expand without end.
        """
        encoding = self.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip"):
            raise unreadable("求めていない形式で圧縮されています")
        body = gzip.GzipFile(fileobj=self) if encoding == "gzip" else self
        limit = limit or (MAX_REPLY_BYTES if encoding == "gzip" else sys.maxsize)
        size = 0
        try:
            while chunk := body.read1(CHUNK_BYTES):
                raise_if_stopped()
                if (size := size + len(chunk)) > limit:
                    raise unreadable(f"応答が上限（{format_size(limit)}）を超えています")
                yield chunk
            raise_if_stopped()  # a socket that we shut looks like the end of the body
            if self.length:  # urllib says nothing when Content-Length is not reached
                raise EOFError
        except (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException):
            raise Transient(**vars(unreadable("途中で切れているか、壊れています"))) from None

    def failure(self) -> ToolError:
        """Describe a status other than 200."""
        error, later = f"e-Gov が HTTP {self.status} を返しました", "時間をおいて呼び直してください"
        if self.status == 429 or self.status >= 500:
            code = "SOURCE_RATE_LIMITED" if self.status == 429 else "SOURCE_API_ERROR"
            failure = Transient(code, error, later, retryable=True)
            if re.fullmatch("[0-9]+", seconds := self.headers.get("Retry-After", "").strip()):
                failure.retry_after = float(seconds)
            return failure
        if self.status < 400:
            return unreadable(f"HTTP {self.status}")
        page = b"".join(self.chunks(MAX_HELD_BYTES)).decode(errors="replace")
        if self.status == 403 and "メンテナンス" in page:
            error = "e-Gov はメンテナンス中です"
            return ToolError("SOURCE_API_ERROR", error, later, retryable=True)
        is_echo = "proxy-authorization" in page.lower()  # a proxy's page may quote its password
        is_shown = self.status in (400, 404) and not is_echo
        detail = {"cause": page[:MAX_ERROR_CHARS]} if is_shown else None
        hint = "接続先とプロキシの設定（HOUKI_EGOV_BASE_URL・HTTPS_PROXY）を確かめてください"
        return ToolError("SOURCE_API_ERROR", error, hint, detail=detail)


class Handler(urllib.request.AbstractHTTPHandler):
    """Opens http and https URLs with one TLS context, and answers with a Reply."""

    @cached_property
    def context(self) -> ssl.SSLContext:
        return ssl.create_default_context()  # verifies certificates and host names; slow to build

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connect(*args: Any, **options: Any) -> http.client.HTTPConnection:
            connection: http.client.HTTPConnection
            if request.type == "https":
                connection = http.client.HTTPSConnection(*args, **options, context=self.context)
            else:
                connection = http.client.HTTPConnection(*args, **options)
            connection.response_class = Reply
            return connection

        return self.do_open(connect, request)

    https_open = http_open


def connection_failure(error: Exception) -> ToolError:
    """Describe a failure to get any reply, without its text, which can quote a proxy's password."""
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    name = type(cause).__name__
    if isinstance(cause, ssl.SSLCertVerificationError):
        message = f"接続先の証明書を信頼できません（{cause.verify_message}）"
        hint = "組織の認証局を使っているなら、その証明書（PEM）を SSL_CERT_FILE に指定してください"
        return ToolError("SOURCE_API_ERROR", message, hint)
    if isinstance(cause, socket.gaierror):
        name = "EAI_AGAIN" if cause.errno == socket.EAI_AGAIN else "ENOTFOUND"
    elif isinstance(cause, ConnectionResetError):
        name = "ECONNRESET"
    elif isinstance(cause, http.client.BadStatusLine | http.client.LineTooLong):
        return Transient(**vars(unreadable("HTTP の応答ではありません")))
    elif refusal := re.match("Tunnel connection failed: [0-9]+", str(cause)):
        name = refusal[0]
    elif isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError):
        name = errno.errorcode.get(cause.errno, name).removeprefix("WSA")
    message = f"e-Gov に接続できません（{name}）"
    hint = "ネットワークと、プロキシの設定（HTTPS_PROXY・NO_PROXY）を確かめてください"
    return Transient("SOURCE_UNAVAILABLE", message, hint, retryable=True, detail={"cause": name})


def redirect_target(url: str, location: str) -> str:
    """Return where a redirect leads, unless that is another scheme, host or port."""

    def origin(url: str) -> tuple[object, ...]:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        return parts.scheme, parts.username, parts.hostname, port

    with suppress(ValueError):
        target = urljoin(url, quote(location.strip(), string.punctuation, "latin-1"))
        if origin(target) == origin(url):
            return target
    raise unreadable("別の接続先への転送には従いません", retryable=False)


class Http:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        # Unlike the default opener, this one follows no redirect and opens no file: or ftp: URL.
        self.opener = urllib.request.OpenerDirector()
        for handler in (urllib.request.ProxyHandler(), Handler(), urllib.request.UnknownHandler()):
            self.opener.add_handler(handler)

    def open(self, url: str, encoding: str) -> Reply:
        """Send one request, and log it."""
        headers = {"Accept-Encoding": encoding, "User-Agent": f"{NAME}/{__version__}"}
        try:
            request = urllib.request.Request(url, headers=headers)
            reply: Reply = self.opener.open(request, timeout=self.settings.timeout + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            log.info("GET %s no reply", url)
            raise connection_failure(error) from None
        log.info("GET %s %s", url, reply.status)
        return reply

    def attempt(self, url: str, encoding: str, read: Callable[[Reply], T]) -> T:
        target, detail = url, dict[str, object](url=url)
        try:
            for _ in range(1 + MAX_REDIRECTS):
                with self.open(target, encoding) as reply:
                    detail["status"] = reply.status
                    if reply.status == 200:
                        return read(reply)
                    if reply.status not in (301, 302, 303, 307, 308):
                        raise reply.failure()
                    target = redirect_target(target, reply.headers.get("Location", ""))
            raise unreadable("転送が終わりません", retryable=False)
        except ToolError as error:
            if error.code.startswith("SOURCE_"):
                error.detail = detail | (error.detail or {})
            raise

    async def get(self, call: Call, url: str, encoding: str, read: Callable[[Reply], T]) -> T:
        """Return what `read` makes of a 200 reply, trying again after transient failures."""
        pauses = [pause * random.uniform(0.8, 1.2) for pause in self.settings.retry_pauses]
        while True:
            try:
                async with self.slots:
                    return await Worker(lambda: self.attempt(url, encoding, read)).result()
            except Transient as failure:
                if not pauses:
                    raise
                usual = pauses.pop(0)
                pause = usual if failure.retry_after is None else failure.retry_after
                if asyncio.get_running_loop().time() + pause >= call.deadline:
                    raise
            await asyncio.sleep(pause)


@asynccontextmanager
async def within_deadline(call: Call, url: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout_at(call.deadline):
            yield
    except TimeoutError:
        error, detail = "e-Gov の応答が時間内に終わりませんでした", {"url": url}
        hint = "時間をおいて呼び直すか、HOUKI_EGOV_TIMEOUT を延ばしてください"
        raise ToolError("SOURCE_TIMEOUT", error, hint, retryable=True, detail=detail) from None


class Cache(Generic[T]):
    """Keeps recent answers by URL, and lets simultaneous calls share the request for one."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[float, asyncio.Task[T]]] = {}

    async def get(self, call: Call, url: str, load: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async with within_deadline(call, url):
            while url in self.entries and time.time() < self.entries[url][0]:
                task = self.entries[url][1]
                await asyncio.wait([task])  # unlike `await task`, leaving does not cancel it
                if not task.cancelled():  # else its owner left, and a waiting call takes over
                    return task.result()
            now = time.time()
            until_midnight = 86400 - (now + 9 * 3600) % 86400  # in Japan, when amendments apply
            task = asyncio.create_task(load())
            self.entries.pop(url, None)
            self.entries[url] = entry = now + min(CACHE_SECONDS, until_midnight), task
            if len(self.entries) > CACHE_ENTRIES:
                del self.entries[next(iter(self.entries))]
            try:
                return await task
            except BaseException:
                if self.entries.get(url) is entry:
                    del self.entries[url]
                raise


# ==== Files =======================================================================================

RECEIPT_SUFFIX = ".receipt.json"
SHA256 = re.compile("[0-9a-f]{64}")
UNSAFE_CHARACTER = "[^A-Za-z0-9_.\\-々\u3041-\u30ff\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U0003134f]"
WINDOWS_DEVICE = r"(?i)(?:CON|PRN|AUX|NUL|COM[0-9]|LPT[0-9])(?:\.|$)"


def safe_name(name: str) -> str:
    """Return a name that is one ordinary path component on every system, and no receipt's."""
    name = re.sub(UNSAFE_CHARACTER, "_", base_name(name))
    name = name.encode()[-MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".")
    name = re.sub(r"(?i)\.(?=receipt\.json$|$)", "_", name)  # Windows would drop a final dot
    return f"_{name}" if re.match(WINDOWS_DEVICE, name) else name or "file"


@dataclass(kw_only=True)
class Receipt:
    """One download. This is stored data: see the README. Every later release must read it."""

    # What is asked for. A tool fills in these, and a source the rest.
    law_name: str
    at: str | None
    url: str
    law: Law
    kind: str  # the file type of a law's text, or "file" or "zip" for attachments
    law_revision_id: str | None = None  # for a text only the reply tells, if it does
    attachment: Attachment | None = None
    # What e-Gov answered.
    retrieved_at: str = ""
    response_file_name: str | None = None
    response_content_type: str | None = None
    records_lost: bool = False  # the file once answered calls that its receipt no longer lists
    # The file as it is now, which all its downloads share. The path is relative, and not stored.
    path: str = ""
    bytes: int = 0
    sha256: str = ""

    @property
    def subject(self) -> tuple[str, str, str | None]:
        """What the file is, whichever revision it is of."""
        return self.law.law_id, self.kind, self.attachment.src if self.attachment else None


def checksum(stored: Json) -> str:
    """Hash what the file cannot vouch for, so that a garbled day or ID is never believed."""
    rest = {key: stored[key] for key in stored.keys() - {"bytes", "sha256", "checksum"}}
    text = json.dumps(rest, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def encode_receipts(receipts: list[Receipt]) -> bytes:
    """Return the receipt file for a file's downloads, the latest first."""
    downloads = json.loads(to_json(receipts))
    for download in downloads:
        del download["path"], download["bytes"], download["sha256"]
    file = {"format": 1, "bytes": receipts[0].bytes, "sha256": receipts[0].sha256}
    stored = file | downloads[0] | {"earlier": downloads[1:]}
    return f"{to_json(stored | {'checksum': checksum(stored)}, indent=2)}\n".encode()


def read_receipts(files_dir: Path, path: str) -> list[Receipt]:
    """Return a file's downloads, the latest first, or none if its receipt is absent or damaged."""

    def decode(download: Json) -> Receipt:
        if found := download.get("attachment"):
            found["location"] = found["location"] and Location(**found["location"])
            download["attachment"] = Attachment(**found)
        download["law"] = Law(**download["law"])
        return Receipt(**download, **file)

    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        with open(f"{files_dir}/{path}{RECEIPT_SUFFIX}", "rb", buffering=0) as source:
            stored = json.loads(source.read(min(os.fstat(source.fileno()).st_size, MAX_HELD_BYTES)))
        is_intact = checksum(stored) == stored.pop("checksum") and stored.pop("format") == 1
        file = {"path": path, "bytes": stored.pop("bytes"), "sha256": stored.pop("sha256")}
        if is_intact and type(file["bytes"]) is int and SHA256.fullmatch(file["sha256"]):
            return [decode(download) for download in [stored, *stored.pop("earlier")]]
    return []


def with_earlier(new: Receipt, earlier: list[Receipt], overwrites: bool) -> list[Receipt]:
    """Return a saved file's downloads: the new one, then the earlier ones that it still answers."""
    is_revision = (new.law_revision_id or "").startswith(f"{new.law.law_id}_")
    kept = [
        each
        for each in earlier  # another file may have had this name
        if each.subject == new.subject and (is_revision or each.sha256 == new.sha256)
    ]
    lost = kept[0].records_lost if kept else overwrites
    others = [each for each in kept if (each.law_name, each.at) != (new.law_name, new.at)]
    return [replace(new, records_lost=lost), *others]


@contextmanager
def staged(folder: Path, chunks: Iterable[bytes]) -> Iterator[tuple[Path, str]]:
    """Yield a temporary file, flushed to disk, and its SHA-256. Remove it unless it was renamed."""
    path, digest = folder / f".{os.urandom(8).hex()}.part", hashlib.sha256()
    try:
        with path.open("xb") as file:
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk)
            file.flush()
            os.fsync(file.fileno())
        yield path, digest.hexdigest()
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other threads and processes out. The system ends the lock if its holder dies."""
    descriptor = None
    try:
        if sys.platform == "win32":
            while descriptor is None:
                with suppress(FileExistsError, PermissionError):
                    descriptor = os.open(folder / ".lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
                raise_if_stopped()
                time.sleep(0.005)
        else:
            import fcntl

            fcntl.flock(descriptor := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def save(files_dir: Path, receipt: Receipt, chunks: Iterable[bytes]) -> Receipt:
    """Put a file and its receipt under their names, once both are whole on disk."""
    file_path, receipt_path = files_dir / receipt.path, files_dir / (receipt.path + RECEIPT_SUFFIX)
    folder = file_path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (file_path, receipt_path):
            is_link = path.resolve() != files_dir.resolve() / path.relative_to(files_dir)
            if is_link or (path.exists() and not path.is_file()):
                raise OSError(f"リンクか、通常のファイルでないものがあります: {path}")
        with staged(folder, chunks) as (new_file, sha256), locked(folder):
            receipt = replace(receipt, bytes=new_file.stat().st_size, sha256=sha256)
            earlier = read_receipts(files_dir, receipt.path)
            receipts = with_earlier(receipt, earlier, file_path.exists() or receipt_path.exists())
            with staged(folder, [encode_receipts(receipts)]) as (new_receipt, _):
                raise_if_stopped()
                new_file.replace(file_path)
                new_receipt.replace(receipt_path)
        return receipt
    except (OSError, RuntimeError, UnicodeError) as cause:  # RuntimeError: a loop of links
        error = f"{files_dir} に保存できません: {cause}"
        hint = "空き容量と権限を確かめるか、HOUKI_EGOV_FILES_DIR で別の保存先を指定してください"
        raise ToolError("SAVE_FAILED", error, hint, detail={"cause": str(cause)}) from None


def walk(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Yield each relative POSIX path, and whether it is a regular file. Follow no link."""
    try:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry.is_file(follow_symlinks=False)
    except OSError:
        if prefix:  # a folder that cannot be listed is still something to report
            yield prefix.rstrip("/"), False


class Inventory:
    """What is in the files directory, by relative path."""

    def __init__(self, files_dir: Path) -> None:
        self.files_dir = files_dir
        self.is_regular = dict(walk(files_dir))

    def receipts(self) -> Iterator[tuple[str, list[Receipt]]]:
        """Yield each file that is there or has a receipt, with its downloads."""
        for path in sorted({path.removesuffix(RECEIPT_SUFFIX) for path in self.is_regular}):
            has_receipt = self.is_regular.get(path + RECEIPT_SUFFIX)
            yield path, read_receipts(self.files_dir, path) if has_receipt else []

    def measure(self, path: str) -> tuple[str, int] | None:
        """Return the SHA-256 and size of a regular file that can be read."""
        if self.is_regular.get(path):
            with suppress(OSError), open(f"{self.files_dir}/{path}", "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        return None


def verify(files_dir: Path) -> tuple[Json, bool]:
    """Check every file against its receipt. Return the report, and whether all is well."""
    inventory, ok = Inventory(files_dir), 0
    measures = {path: inventory.measure(path) for path in sorted(inventory.is_regular)}
    problems: Json = {"changed": [], "missing": [], "unreadable": [], "unrecorded": []}
    for path, receipts in inventory.receipts():
        if path + RECEIPT_SUFFIX not in measures:
            problems["unrecorded"].append(path)
        elif not receipts:
            problems["unreadable"].append(path + RECEIPT_SUFFIX)
        elif measures.get(path) != (receipts[0].sha256, receipts[0].bytes):
            problems["changed" if path in measures else "missing"].append(path)
        else:
            ok += 1
    lines = "".join(f"{measure[0]}  {path}\n" for path, measure in measures.items() if measure)
    digest = hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()
    return {"ok": ok, **problems, "digest": digest}, ok > 0 and not any(problems.values())


# ==== Sources =====================================================================================
# Egov and Shelf have the same three methods, which raise ToolError if they have no answer:
#   find_law       the one law that a call names
#   find_revision  that law's revision on the call's day, with its attachments
#   obtain         the receipt of a whole copy on disk, or None if the URL is answer enough


def api_url(settings: Settings, *path: str, **query: object) -> str:
    """Build an API URL in which every value stays text. Empty parameters are left out."""
    parts = (quote(part, safe="", errors="replace") for part in path)
    given = {name: value for name, value in query.items() if value}
    parameters = urlencode(given, errors="replace", quote_via=quote)
    return "/".join([settings.base_url, *parts]) + (f"?{parameters}" if parameters else "")


def egov_error(body: str) -> tuple[str, str]:
    """Return the code and message in an error body, JSON or XML, or two empty strings."""
    with suppress(ValueError, LookupError, TypeError, RecursionError, ElementTree.ParseError):
        if body.lstrip().startswith("<"):
            error = {child.tag: child.text for child in ElementTree.fromstring(body.strip())}
        else:
            error = json.loads(body)
        return str(error["code"]).strip(), str(error.get("message") or "").strip()
    return "", ""


@contextmanager
def explained(call: Call, endpoint: str, law: Law | None = None) -> Iterator[None]:
    """Give e-Gov's own error codes the meaning that they have at an endpoint."""
    try:
        yield
    except ToolError as failure:
        detail = failure.detail or {}
        code, message = egov_error(detail.get("cause", ""))
        coded = detail | {"cause": code}
        match endpoint, detail.get("status"), code:
            case "attachment", 400 | 404, "404003":
                error = "この添付ファイルは一覧にありますが、e-Gov に実体がありません"
                hint = "別の添付ファイルか、別の時点（at）を試してください"
                raise ToolError("ATTACHMENT_NOT_FOUND", error, hint, detail=detail) from None
            case "laws" | "law_data" | "law_file", 400, "400044" if call.at:
                issue = "e-Gov が受け付ける時点の範囲の外です"
                hint = f"at を改めてください。e-Gov の説明: {message}"
                raise invalid_argument("at", issue, f"at は {issue}", hint, **coded) from None
            case "law_data" | "law_file", 404, "404004" if law:
                error = f"e-Gov に law_id {law.law_id} の法令がありません"
                hint, actions = "法令を探し直してください", [search_action(call)]
                if call.at:
                    error = f"{law.title} は {call.at} の時点の e-Gov に収録されていません"
                    hint, actions = "at を改めてください", [revisions_action(call), *actions]
                raise ToolError("LAW_NOT_FOUND", error, hint, actions, detail=coded) from None
        raise


def read_search_page(reply: Reply) -> tuple[Hits, int | None]:
    """Return a page's hits and the offset of the next page."""
    body = b"".join(reply.chunks(MAX_HELD_BYTES))
    try:
        page = json.loads(body)
        entries = page.get("laws", [] if page.get("count") == 0 else None)
        following = page.get("next_offset")
        if not isinstance(entries, list) or not isinstance(following, int | None):
            raise TypeError
        infos = [entry["revision_info"] | entry["law_info"] for entry in entries]
        hits = {law_from(info): (info.get("abbrev") or "").split(",") for info in infos}
        return hits, following
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise unreadable("法令検索の JSON ではありません") from None


def received(wanted: Receipt, reply: Reply) -> Receipt:
    """Add to a receipt what a download's headers say, and the path to save it under."""
    sent_name, revision_id = "", wanted.law_revision_id
    with suppress(LookupError, TypeError, ValueError):  # no name, or a malformed one
        parameters: list[Any] = reply.headers.get_params([], "Content-Disposition")
        names = [value for key, value in parameters if key == "filename"]  # filename* is put last
        sent_name = email.utils.collapse_rfc2231_value(names[-1])
    if wanted.kind in TEXT_TYPES:
        name = sent_name or f"{wanted.law.law_id}.{wanted.kind}"
        found = re.fullmatch(r"([A-Za-z0-9_]+)\.[A-Za-z0-9]+", sent_name)
        revision_id = found[1] if found else None
        check_revision(wanted.law, base_name(sent_name))
    else:
        name = wanted.attachment.file_name if wanted.attachment else f"{revision_id}.zip"
    return replace(
        wanted,
        law_revision_id=revision_id,
        retrieved_at=timestamp(),
        response_file_name=sent_name or None,
        response_content_type=reply.headers.get("Content-Type"),
        path=f"{safe_name(revision_id or wanted.law.law_id)}/{safe_name(name)}",
    )


def check_size(size: int, limit: int, url: str) -> None:
    if size > limit:
        error = f"ファイルが大きすぎます: {format_size(size)}（上限 {format_size(limit)}）"
        hint = "保存せず url をそのまま使ってください"
        raise ToolError("FILE_TOO_LARGE", error, hint, detail={"bytes": size, "url": url})


def file_chunks(call: Call, wanted: Receipt, limit: int, reply: Reply) -> Iterator[bytes]:
    """Yield a download, and raise before it ends if it is not fit to be saved."""
    total = None if "Content-Encoding" in reply.headers else reply.length
    size, start = 0, b""
    for chunk in reply.chunks():
        size += len(chunk)
        start += chunk[: MAX_ERROR_CHARS - len(start)]
        call.progress(size, total)
        if size <= limit:  # past it, count on: the error gives the full size
            yield chunk
    check_size(size, limit, wanted.url)
    text = start.decode("utf-8-sig", errors="replace")
    is_page = wanted.kind != "html" and re.match(r"(?i)\s*<(!doctype html|html)", text)
    if not size or is_page or egov_error(text)[0]:
        raise unreadable("中身が空か、エラーのページです")


class Egov:
    """Answers from the API."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.http = Http(settings)
        self.searches = Cache[Hits]()
        self.revisions = Cache[Revision]()

    async def search(self, call: Call, **query: str | None) -> Hits:
        """Return the hits on every page. e-Gov matches partially, and does not rank."""
        options = {"limit": 1000, "omit_current_revision_info": "true", "response_format": "json"}
        url = partial(api_url, self.settings, "laws", **query, **options)

        async def load() -> Hits:
            found: Hits = {}
            offset = 0
            for _ in range(MAX_SEARCH_PAGES):
                page = url(offset=offset)
                hits, following = await self.http.get(call, page, "gzip", read_search_page)
                found |= hits
                if following is None:
                    return found
                if following <= offset:
                    break
                offset = following
            raise replace(unreadable("ページが終わりません"), detail={"url": page, "status": 200})

        with explained(call, "laws"):
            return await self.searches.get(call, url(), load)

    async def find_law(self, call: Call) -> Law:
        name = call.law_name.strip()
        if law := look_up(name):
            return law
        if LAW_ID.fullmatch(law_id := fold(name)):
            hits = await self.search(call, law_id=law_id)
            return choose_law(call, [law for law in hits if law.law_id == law_id], {})
        cited = TITLE_AND_NUMBER.fullmatch(fold(name))
        if number := as_law_number(cited[2] if cited else name):
            hits = await self.search(call, law_num=number)
            hits = {law: hits[law] for law in hits if as_law_number(law.law_num) == number}
            if laws := best_matches(cited[1], hits) if cited else list(hits):
                return choose_law(call, laws, {})
        hits = await self.search(call, law_title=name, asof=call.at)
        if not hits and respell(name) != name:
            hits = await self.search(call, law_title=respell(name), asof=call.at)
        return choose_law(call, best_matches(name, hits), hits)

    async def find_revision(self, call: Call, law: Law) -> Revision:
        def read(reply: Reply) -> Revision:
            return LawDataReader().read(law, reply.chunks(MAX_REPLY_BYTES))

        async def load() -> Revision:
            return await self.http.get(call, url, "gzip", read)

        url = api_url(self.settings, "law_data", law.law_id, asof=call.at, response_format="xml")
        with explained(call, "law_data", law):
            return await self.revisions.get(call, url, load)

    async def obtain(self, call: Call, wanted: Receipt) -> Receipt | None:
        def read(reply: Reply) -> Receipt:
            subtype, limit = reply.headers.get_content_subtype(), self.settings.max_bytes
            is_page = "html" in subtype or ("json" in subtype and wanted.kind != "json")
            if is_page and "Content-Disposition" not in reply.headers:
                raise unreadable("ファイルではなく、案内やエラーのページが届きました")
            check_size(reply.length or 0, limit, wanted.url)
            chunks = file_chunks(call, wanted, limit, reply)
            return save(self.settings.files_dir, received(wanted, reply), chunks)

        if not call.save:
            return None
        with explained(call, "law_file" if wanted.kind in TEXT_TYPES else "attachment", wanted.law):
            async with within_deadline(call, wanted.url):
                return await self.http.get(call, wanted.url, "identity", read)


def enforced_on(path: str) -> str:
    """Return the day in the revision ID that a path starts with, or "" if it has none."""
    day = re.match("[^/_]+_([0-9]{4})([0-9]{2})([0-9]{2})_", path)
    return "-".join(day.groups()) if day else ""


def could_be_later(path: str, held: Receipt, earliest: str) -> bool:
    """Say whether a path with unknown downloads could be a later answer for the day of `held`."""
    day, is_elsewhere = enforced_on(path), path.split("/")[0] != held.path.split("/")[0]
    return is_elsewhere and (not day or earliest <= day <= (held.at or "9999-12-31"))


def could_replace(path: str, held: Receipt) -> bool:
    """Say whether such a path could be a later revision of the same file."""
    suffix = path.rpartition(".")[2]
    is_alike = suffix == held.kind if held.kind in TEXT_TYPES else suffix not in TEXT_TYPES
    if not path.startswith(held.law.law_id) or not (is_alike or "/" not in path):
        return False
    # A later answer is never older than a revision that was already in force at the download.
    return could_be_later(path, held, min(enforced_on(held.path), held.retrieved_at[:10]))


def answers_attachment_call(call: Call, held: Receipt) -> bool:
    """Say whether a download answers the call, as it would have with e-Gov's whole list at hand."""
    src, file = call.src.strip(), held.attachment
    if call.tool == "list_attachments":
        return held.kind not in TEXT_TYPES
    if not file:
        return held.kind == "zip" and not src
    return src == file.src or (file.name_is_unique and base_name(src) == file.file_name)


class Shelf:
    """Repeats answers that e-Gov gave, from the receipts as they are when it is made."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.inventory = Inventory(settings.files_dir)
        files = dict(self.inventory.receipts())
        self.unreadable = [path for path in files if not files[path] and "/." not in f"/{path}"]
        self.doubtful = self.unreadable + [  # these may have answered calls that no receipt lists
            path for path, receipts in files.items() if receipts and receipts[0].records_lost
        ]
        self.receipts = [receipt for receipts in files.values() for receipt in receipts]
        self.receipts.sort(key=lambda receipt: receipt.retrieved_at, reverse=True)

    def of_law(self, law_id: str) -> list[Receipt]:
        return [held for held in self.receipts if held.law.law_id == law_id]

    def unavailable(self, reason: str, close: list[Receipt]) -> ToolError:
        labels = dict.fromkeys(
            f"{held.law.title}（{held.law.law_id}、"
            f"{held.attachment.file_name if held.attachment else held.kind}、"
            f"at {held.at or 'なし'}、{held.retrieved_at[:10]} 取得）"
            for held in close or self.receipts
        )
        hint = (
            f"保存済み: {format_some([*labels]) or 'なし'}。e-Gov に接続できる環境で、同じ名前と "
            "at の get_law_file か get_attachment を save: true で呼び、その保存先を "
            f"{self.settings.files_dir} に持ち込んでください。破損は verify コマンドで調べられます"
        )
        if self.unreadable:
            hint += f"。receipt が無いか壊れているもの: {format_some(self.unreadable)}"
        return ToolError("SOURCE_UNAVAILABLE", f"オフラインでは答えられません: {reason}", hint)

    def refuse_rivals(self, held: Receipt, rivals: list[str]) -> None:
        if rivals:
            reason = f"より新しいかもしれない {rivals[0]} の記録が失われています"
            raise self.unavailable(reason, self.of_law(held.law.law_id))

    def latest(self, call: Call, law: Law, fits: Callable[[Receipt], bool]) -> Receipt:
        """Return the latest download for the call's day of the file that fits."""
        close = self.of_law(law.law_id)
        that_day = [held for held in close if held.at == call.at]
        if not (fitting := next(filter(fits, that_day), None)):
            raise self.unavailable(f"{law.title} のこのファイルと at の記録がありません", close)
        held = next(each for each in that_day if each.subject == fitting.subject)
        self.refuse_rivals(held, [path for path in self.doubtful if could_replace(path, held)])
        return held

    async def find_law(self, call: Call) -> Law:
        name = fold(call.law_name)
        if law := look_up(name):
            return law
        if by_id := self.of_law(name):
            return by_id[0].law
        typed = {call.law_name, *(held.law_name for held in self.receipts)}
        keys = {each: as_law_number(each) or fold(each) for each in typed}
        named = [held for held in self.receipts if keys[held.law_name] == keys[call.law_name]]
        if not (held := next((each for each in named if each.at == call.at), None)):
            close = named + [each for each in self.receipts if name in each.law.title]
            raise self.unavailable(f"この名前（{name}）と at で保存された記録がありません", close)
        # A name can pass to another law, but only to one that takes effect after the download.
        others = (path for path in self.doubtful if not path.startswith(held.law.law_id))
        later = (path for path in others if could_be_later(path, held, held.retrieved_at[:10]))
        self.refuse_rivals(held, [path for path in later if enforced_on(path)])
        return held.law

    async def find_revision(self, call: Call, law: Law) -> Revision:
        latest = self.latest(call, law, partial(answers_attachment_call, call))
        revision_id = latest.law_revision_id or ""
        files = {
            held.attachment.src: held.attachment
            for held in reversed(self.of_law(law.law_id))
            if held.attachment and held.at == call.at and held.law_revision_id == revision_id
        }
        return Revision(latest.law, revision_id, latest.retrieved_at, files, has_zip=True)

    async def obtain(self, call: Call, wanted: Receipt) -> Receipt:
        held = self.latest(call, wanted.law, lambda each: each.subject == wanted.subject)
        if await asyncio.to_thread(self.inventory.measure, held.path) != (held.sha256, held.bytes):
            reason = f"{held.path} が無いか、保存したときと中身が違います"
            raise self.unavailable(reason, self.of_law(wanted.law.law_id))
        return held

    @staticmethod
    def marked(result: Result) -> Result:
        note = f"{result.note}オフラインです（e-Gov からの取得は {result.meta.retrieved_at}）。"
        if isinstance(result, ListResult):
            note += "一覧と件数は、保存済みの添付ファイルだけのものです。"
        return replace(result, note=note, offline=True)


Source = Egov | Shelf

# ==== Tools =======================================================================================

CONTENT_TYPES = {
    "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    "html": "text/html",
    "jpg": "image/jpeg",
    "json": "application/json",
    "pdf": "application/pdf",
    "png": "image/png",
    "rtf": "application/rtf",
    "xml": "application/xml",
    "zip": "application/zip",
}
HOW_TO_SAVE = "ファイルをディスクに置くには save: true を付けてください"


def meta_of(call: Call, law: Law, retrieved_at: str, revision_id: str | None = None) -> Meta:
    url = f"https://laws.e-gov.go.jp/law/{quote(law.law_id, safe='', errors='replace')}"
    return Meta(
        **vars(law), retrieved_at=retrieved_at, url=url, at=call.at, law_revision_id=revision_id
    )


def file_of(source: Source, revision: Revision, one: Attachment | None) -> File:
    """Describe one attachment or, given None, the zip of them all."""
    url = api_url(source.settings, "attachment", revision.revision_id, src=one and one.src)
    if not one:
        return File(None, f"{revision.revision_id}.zip", "zip", CONTENT_TYPES["zip"], url, None)
    file_type = os.path.splitext(one.file_name)[1][1:].lower()
    types = file_type, CONTENT_TYPES.get(file_type, "application/octet-stream")
    return File(one.src, one.file_name, *types, url, one.location, one.updated, one.subjects)


def unsaved_note(source: Source, start: str) -> str:
    return f"{start}{HOW_TO_SAVE}（{source.settings.files_dir} 以下に保存します）。"


def saved_note(file_name: str, saved: Saved) -> str:
    return f"{file_name}（{format_size(saved.bytes)}）を {saved.path} に保存しました。"


def read_pdf(tool: str, **example: str) -> Action:
    return elsewhere(f"pdf-reader-mcp:{tool}", "pdf の本文を読めます", **example)


async def get_law_file(source: Source, call: Call) -> LawFileResult:
    law = await source.find_law(call)
    url = api_url(source.settings, "law_file", call.file_type, law.law_id, asof=call.at)
    wanted = Receipt(law_name=call.law_name, at=call.at, url=url, law=law, kind=call.file_type)
    if held := await source.obtain(call, wanted):
        path, sent_name = source.settings.files_dir / held.path, held.response_file_name
        saved = SavedText(str(path), held.bytes, held.sha256, sent_name, held.law_revision_id)
        meta = meta_of(call, held.law, held.retrieved_at)
        note = saved_note(sent_name or path.name, saved)
    else:
        saved, meta = None, meta_of(call, law, timestamp())
        day = f"時点 {call.at} 以前で最新の履歴" if call.at else "現時点で最新の履歴"
        what = f"{law.title} の本文を {call.file_type} で取る URL です。"
        note = unsaved_note(source, f"{what}認証なしで開けます（{day}）。")
    get_law = elsewhere("get_law", "条文だけを読めます", law_name=call.law_name, article="1")
    return LawFileResult(
        meta=meta,
        note=note,
        next_actions=[get_law] if call.file_type in ("xml", "json") else None,
        file_type=call.file_type,
        content_type=CONTENT_TYPES[call.file_type],
        url=url,
        saved=saved,
    )


def choose_attachment(call: Call, revision: Revision) -> Attachment | None:
    """Return the one attachment that `src` names, or None for the zip of them all."""
    if not revision.has_zip:
        error = f"{revision.law.title} の履歴 {revision.revision_id} に添付ファイルはありません"
        cause = "attached_files_info が空で、本文に Fig 要素もありません"
        if revision.empty_figures:
            cause = f"本文の図 {revision.empty_figures} 件は、e-Gov にファイルがありません"
        hint = f"{cause}。別の時点（at）の履歴には付いていることがあります"
        raise ToolError("ATTACHMENT_NOT_FOUND", error, hint, [revisions_action(call)])
    src, name = call.src.strip(), base_name(call.src.strip())
    if not src or src in revision.attachments:
        return revision.attachments.get(src)
    namesakes = [each.src for each in revision.attachments.values() if each.file_name == name]
    if len(namesakes) == 1:
        return revision.attachments[namesakes[0]]
    if not namesakes:
        hint = f"この履歴の src: {format_some([*revision.attachments])}"
        again = call.continued("list_attachments", "一覧から src を選び直せます")
        raise ToolError("ATTACHMENT_NOT_FOUND", f"一覧に無い src です: {src}", hint, [again])
    error = f'ファイル名 "{name}" の添付ファイルが {len(namesakes)} 件あります。'
    error += "src を一覧の形で指定してください"
    issue, hint = "同じファイル名の添付ファイルが複数あります", format_some(namesakes)
    actions = [call.repeated("この src を指定して取れます", src=each) for each in namesakes]
    del actions[MAX_SUGGESTIONS:]
    raise replace(invalid_argument("src", issue, error, hint), next_actions=actions)


async def get_attachment(source: Source, call: Call) -> AttachmentResult:
    revision = await source.find_revision(call, await source.find_law(call))
    attachment = choose_attachment(call, revision)
    file, kind = file_of(source, revision, attachment), "file" if attachment else "zip"
    wanted = Receipt(law_name=call.law_name, at=call.at, url=file.url, law=revision.law, kind=kind)
    wanted = replace(wanted, law_revision_id=revision.revision_id, attachment=attachment)
    if held := await source.obtain(call, wanted):
        path = str(source.settings.files_dir / held.path)
        saved = SavedAttachment(path, held.bytes, held.sha256, held.response_content_type)
        note, action = saved_note(file.file_name, saved), read_pdf("read_text", path=path)
    else:
        saved, action = None, read_pdf("read_url", url=file.url)
        note = unsaved_note(source, f"{file.file_name} の URL です。認証なしで開けます。")
        if not attachment:
            count = len(revision.attachments)
            note = f"添付ファイル {count} 件をまとめた zip の URL です。{HOW_TO_SAVE}。"
    return AttachmentResult(
        **vars(replace(file, subjects=None)),
        meta=meta_of(call, revision.law, (held or revision).retrieved_at, revision.revision_id),
        note=note,
        next_actions=[action] if file.file_type == "pdf" else None,
        kind=kind,
        saved=saved,
    )


def list_note(revision: Revision, matched: int, shown: int) -> str:
    note = f"添付ファイルは {len(revision.attachments)} 件です。"
    if shown:
        note += f"該当する {matched} 件のうち {shown} 件を返しました。"
    elif matched:
        note += f"該当は {matched} 件なので、offset を {matched} より小さくしてください。"
    elif revision.attachments:
        note += "query に当たるものはありません。query を付けずに一覧を取ってください。"
    if revision.empty_figures:
        note += f"本文の図 {revision.empty_figures} 件は、e-Gov にファイルがありません。"
    return note


async def list_attachments(source: Source, call: Call) -> ListResult:
    revision = await source.find_revision(call, await source.find_law(call))
    matches, end = list(revision.attachments.values()), call.offset + call.limit
    if query := search_form(call.query):
        matches = [each for each in matches if query in each.searchable]
    shown = matches[call.offset : end]
    page = [file_of(source, revision, each) for each in shown]
    actions = [call.continued("get_attachment", "1 件を取れます", src=one.src) for one in shown[:1]]
    pdfs = [file for file in page if file.file_type == "pdf"]
    actions += [read_pdf("read_url", url=pdf.url) for pdf in pdfs[:1]]
    return ListResult(
        meta=meta_of(call, revision.law, revision.retrieved_at, revision.revision_id),
        note=list_note(revision, len(matches), len(page)),
        next_actions=actions or None,
        count=len(revision.attachments),
        matched=len(matches),
        next_offset=end if end < len(matches) else None,
        zip_url=file_of(source, revision, None).url if revision.has_zip else None,
        attachments=page,
    )


# The JSON Schema of each argument. tools/list, the argument check and the command line all read it.
TEXT: Json = {"type": "string", "maxLength": MAX_ARGUMENT_CHARS}
SCHEMAS: dict[str, Json] = {
    "law_name": TEXT | {"minLength": 1},
    "file_type": {"type": "string", "enum": list(TEXT_TYPES)},
    "src": TEXT,
    "at": {"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"},
    "save": {"type": "boolean", "default": Call.save},
    "query": TEXT,
    "offset": {"type": "integer", "minimum": 0, "default": Call.offset},
    "limit": {"type": "integer", "minimum": 1, "maximum": 500, "default": Call.limit},
}
DESCRIPTIONS = {
    "law_name": f"{NAME_FORMS}。題名は略さず、条番号は付けない",
    "file_type": "xml（法令標準 XML）・json・html・rtf・docx（Word）のどれか",
    "src": "list_attachments が返した src か、そのファイル名。省くと添付全部の zip",
    "at": "時点（YYYY-MM-DD）。その日以前で最新の履歴を使う。省くと現時点",
    "save": "true でファイルを保存し、絶対パスを返す。省くと URL だけを返す",
    "query": "ファイル名・見出し・関係する条の見出しに含まれる 1 語。例: 出生、第30号様式",
    "offset": "読み飛ばす件数。続きを取るには、前の応答の next_offset を渡す",
    "limit": "1 回に返す件数（1〜500）",
}


@dataclass(frozen=True)
class Tool:
    run: Callable[[Source, Call], Coroutine[Any, Any, Result]]
    description: str
    required: list[str]
    optional: list[str]

    @property
    def properties(self) -> dict[str, Json]:
        names = self.required + self.optional
        return {name: SCHEMAS[name] | {"description": DESCRIPTIONS[name]} for name in names}


TOOLS = {
    "get_law_file": Tool(
        get_law_file,
        "法令の本文全体を 1 つのファイルで取る URL を返し、求められたら保存する。中身は返さない",
        ["law_name", "file_type"],
        ["at", "save"],
    ),
    "list_attachments": Tool(
        list_attachments,
        "法令の添付ファイル（様式・別表・図）を一覧し、用途や様式番号で絞り込む",
        ["law_name"],
        ["at", "query", "offset", "limit"],
    ),
    "get_attachment": Tool(
        get_attachment,
        "添付ファイル 1 件か全部の zip の URL を返し、求められたら保存する。中身は返さない。"
        "src は list_attachments で選び、同じ at を渡す",
        ["law_name"],
        ["src", "at", "save"],
    ),
}
LIST_TOOLS = Action("list_tools", "ツールと引数を tools/list で確かめられます")


def violation(schema: Json, value: Any) -> str | None:
    if schema["type"] == "string" and not isinstance(value, str):
        return "文字列で指定してください"
    if schema["type"] == "boolean" and not isinstance(value, bool):
        return "true か false で指定してください"
    if schema["type"] == "integer" and (type(value) not in (int, float) or value % 1 != 0):
        return "整数で指定してください"
    if "enum" in schema and value not in schema["enum"]:
        return f"{'・'.join(schema['enum'])} のどれかで指定してください"
    if "minimum" in schema and value < schema["minimum"]:
        return f"{schema['minimum']} 以上で指定してください"
    if "maximum" in schema and value > schema["maximum"]:
        return f"{schema['maximum']} 以下で指定してください"
    if "minLength" in schema and len(value) < schema["minLength"]:
        return "空文字は指定できません"
    if "maxLength" in schema and len(value) > schema["maxLength"]:
        return f"{schema['maxLength']} 文字以下で指定してください"
    if "pattern" in schema and not re.fullmatch(schema["pattern"], value):
        return "YYYY-MM-DD の形で指定してください"
    return None


def check_schema(tool: Tool, given: Json) -> None:
    known = tool.required + tool.optional
    issues = [(name, "必須の引数です") for name in tool.required if name not in given]
    for name, value in given.items():
        if name not in known:
            issues.append((name[:MAX_ARGUMENT_CHARS], "inputSchema に無い引数です"))
        elif message := violation(SCHEMAS[name], value):
            issues.append((name, message))
    if issues:
        summary = "; ".join(f"{path}: {message}" for path, message in issues)
        error = f"引数が tools/list の inputSchema に合いません: {summary}"
        hints = [f"{name}: {DESCRIPTIONS[name]}" for name, _ in issues if name in known]
        hint = "; ".join(hints) or f"使える引数: {', '.join(known)}"
        detail = {"issues": [{"path": path, "message": message} for path, message in issues]}
        raise ToolError("INVALID_ARGUMENT", error, hint, [LIST_TOOLS], detail=detail)


def check_call(tool: str, given: Json) -> Json:
    """Return the arguments as Call takes them, or raise for an unknown tool or a bad argument."""
    if tool not in TOOLS:
        error = f"このサーバーに無いツールです: {tool[:MAX_ARGUMENT_CHARS]}"
        raise ToolError("UNKNOWN_TOOL", error, f"使えるツール: {', '.join(TOOLS)}", [LIST_TOOLS])
    check_schema(TOOLS[tool], given)
    if not fold(given["law_name"]):
        hint = "法令名か略称を渡してください"
        raise invalid_argument("law_name", "空白だけは指定できません", "law_name が空です", hint)
    try:
        if "at" in given:
            date.fromisoformat(given["at"])
    except ValueError:
        error, hint = f"at が暦に無い日付です: {given['at']}", "実在する日付を渡してください"
        raise invalid_argument("at", "暦に無い日付です", error, hint) from None
    # To JSON Schema, 50.0 is an integer.
    return {name: int(value) if type(value) is float else value for name, value in given.items()}


async def call_tool(
    egov: Egov, tool: str, given: Json, progress: Callable[[int, int | None], object]
) -> Result | ToolError:
    """Answer one call. Nothing but cancellation escapes."""
    deadline = asyncio.get_running_loop().time() + egov.settings.timeout
    try:
        call = Call(tool, given, deadline, progress, **check_call(tool, given))
        if egov.settings.offline:
            shelf = await asyncio.to_thread(Shelf, egov.settings)
            return shelf.marked(await TOOLS[tool].run(shelf, call))
        return await TOOLS[tool].run(egov, call)
    except ToolError as error:
        return replace(error, tool=tool) if error.code == "INVALID_ARGUMENT" else error
    except Exception as error:
        log.exception("%s failed", tool)
        hint = "不具合です。標準エラー出力のトレースバックを添えて報告してください"
        return ToolError("INTERNAL_ERROR", "内部エラーです", hint, detail={"cause": str(error)})


# ==== Entry points ================================================================================

INSTRUCTIONS = (
    "e-Gov 法令 API から、法令の本文（get_law_file）と様式・図（list_attachments で選んで "
    "get_attachment）の URL を返し、save: true で保存します。"
    "next_actions の get_law・search_law・resolve_abbreviation・get_law_revisions・"
    "pdf-reader-mcp:* は、別の MCP サーバーのツールです。"
)


@dataclass
class Progress:
    """Passes on ten reports a second and the last one, and never goes back after a retry."""

    show: Callable[[int, int | None], object]
    shown: int = 0
    due: float = 0

    def __call__(self, size: int, total: int | None) -> None:
        if size > self.shown and (size == total or time.monotonic() >= self.due):
            self.shown, self.due = size, time.monotonic() + 0.1
            self.show(size, total)


def describe_tool(name: str, tool: Tool) -> Json:
    schema = {"type": "object", "properties": tool.properties, "required": tool.required}
    return {
        "name": name,
        "description": tool.description,
        "inputSchema": schema | {"additionalProperties": False},
        "annotations": {
            "readOnlyHint": "save" not in tool.optional,
            "destructiveHint": False,
            "idempotentHint": True,
        },
    }


def log_in_background() -> None:
    """Log every request, without ever waiting for a client that does not read standard error."""

    def write() -> None:
        while record := records.get():
            with suppress(OSError):  # os.write, since sys.stderr's lock would hold up exit
                os.write(2, f"{record.getMessage()}\n".encode(errors="replace"))

    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    handler = logging.handlers.QueueHandler(records)
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", handlers=[handler])
    log.setLevel(logging.INFO)
    threading.Thread(target=write, daemon=True).start()


async def serve(settings: Settings) -> int:
    """Speak MCP on standard input and output until the input closes."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]  # the SDK would load the plug-ins that they name, or crash on import
    try:
        from mcp import types
        from mcp.server import Server, ServerRequestContext
        from mcp.server.stdio import stdio_server
    except ImportError:
        install = 'pip install "mcp>=2.4.1,<3"'
        print(f"{NAME}: MCP サーバーには mcp SDK が必要です: {install}", file=sys.stderr)
        return 2
    gc.freeze()  # or a large reply sets the collector walking all of the SDK, for 50 ms a time
    log_in_background()
    egov, loop = Egov(settings), asyncio.get_running_loop()

    async def on_list_tools(*_: object) -> types.ListToolsResult:
        tools = [describe_tool(name, tool) for name, tool in TOOLS.items()]
        return types.ListToolsResult.model_validate({"tools": tools})

    async def on_call_tool(
        context: ServerRequestContext[Any, Any], request: types.CallToolRequestParams
    ) -> types.CallToolResult:
        def show(size: int, total: int | None) -> None:
            asyncio.run_coroutine_threadsafe(context.session.report_progress(size, total), loop)

        result = await call_tool(egov, request.name, request.arguments or {}, Progress(show))
        text = to_json(result)
        return types.CallToolResult(
            content=[types.TextContent(text=text)],
            structured_content=json.loads(text),
            is_error=isinstance(result, ToolError),
        )

    server: Server[Any] = Server(
        NAME,
        version=__version__,
        instructions=INSTRUCTIONS,
        on_list_tools=on_list_tools,
        on_call_tool=on_call_tool,
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
    stop_workers()
    return 0


def print_json(value: object) -> None:
    with suppress(BrokenPipeError):
        print(to_json(value, indent=2), flush=True)


async def run_command(settings: Settings, tool: str, given: Json) -> int:
    def show(size: int, total: int | None) -> None:
        if os.isatty(2):
            line = format_size(size) + (f" / {format_size(total)}" if total else "")
            print(f"\r{line:24}", end="", file=sys.stderr, flush=True)

    result = await call_tool(Egov(settings), tool, given, progress := Progress(show))
    if progress.shown and os.isatty(2):
        print(file=sys.stderr)
    print_json(result)
    return 1 if isinstance(result, ToolError) else 0


def command_line() -> argparse.ArgumentParser:
    description = "e-Gov の法令ファイルを取る。コマンドを省くと、標準入出力の MCP サーバーになる"
    parser = argparse.ArgumentParser(NAME, description=description)
    parser.add_argument("--version", action="version", version=f"{NAME} {__version__}")
    commands = parser.add_subparsers(dest="command")
    options: dict[str, Json] = {"boolean": {"action": "store_true"}, "integer": {"type": int}}
    for name, tool in TOOLS.items():
        command = commands.add_parser(name, help=tool.description, allow_abbrev=False)
        for key, schema in tool.properties.items():
            command.add_argument(
                key if key in tool.required else f"--{key}",
                help=schema["description"],
                default=argparse.SUPPRESS,
                **options.get(schema["type"], {}),
            )
    commands.add_parser("verify", help="保存先のファイルを受領書と照合する。通信はしない")
    return parser


def exit_on_signal(number: int, _: object) -> NoReturn:
    """Stop the downloads and leave at once: the SDK would wait for standard input to close."""
    stop_workers()
    os._exit(128 + number)


def main() -> int:
    signal.signal(signal.SIGINT, exit_on_signal)
    signal.signal(signal.SIGTERM, exit_on_signal)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, exit_on_signal)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    given = vars(command_line().parse_args())
    command = given.pop("command")
    try:
        settings = read_settings(os.environ, COMMAND_TIMEOUT if command else SERVER_TIMEOUT)
    except ValueError as error:
        print(f"{NAME}: {error}", file=sys.stderr)
        return 2
    if command == "verify":
        report, passed = verify(settings.files_dir)
        print_json(report)
        return 0 if passed else 1
    return asyncio.run(run_command(settings, command, given) if command else serve(settings))


if __name__ == "__main__":
    sys.exit(main())
