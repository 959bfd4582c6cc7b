"""Damaged lists, indexes, journals and resume states give the right value, or one error."""

import hashlib
import json
import re
import shutil
import tarfile
from unittest.mock import patch

import pytest

from longhaul.errors import LonghaulError
from longhaul.fetch import compression
from longhaul.fetch.addresses import host_of
from longhaul.fetch.decompress import decompress
from longhaul.fetch.download import Expected, download
from longhaul.fetch.lists.download import ConnectionOptions, ListDownload
from longhaul.fetch.lists.journal import Journals, read_journal
from longhaul.fetch.lists.packs import StoredFile, pack_path, read_pack, write_pack
from longhaul.fetch.lists.reading import read_list
from longhaul.fetch.partial import STATE_NAME, PartialFile
from longhaul.fetch.reference import MAX_PROVENANCE_DEPTH, Reference, read_reference
from longhaul.fetch.resuming import Version
from longhaul.fetch.unpacking.attempt import RECORD
from longhaul.preemption import Paused, Preemption
from tests.fetch.fuzzing import JSON, mutants, outcomes, rounds
from tests.fetch.test_decompress import FILES, NOISE, read_tree, tar
from tests.fetch.test_fuzzed_responses import ADDRESS_WORDS
from tests.preemptions import StopAt
from tests.server import NO_FAULT, Server

A, B = "https://example.org/a.npy", "http://me:hunter2@example.org:81/b?v=2"
CONTENTS = {"a": b"first", "b": b"", "c": b'["a", 1, ""]\n'}


def as_file(path, read):
    def read_content(content):
        path.write_bytes(content)
        return read(path)

    return read_content


def journalled(folder):
    journals = Journals(folder)
    held = {
        name: journals.append(0, name, [data], len(data), hashlib.sha256(data).hexdigest())
        for name, data in CONTENTS.items()
    }
    journals.close()
    return held


@rounds(1000)
def test_a_damaged_list_gives_addresses_that_it_contains_or_an_error(count, tmp_path):
    lists = [f"# mine\n{A}\n'{B}' # b\n", f'A title\nname;url\na;{A}\nb;"{B}"\n', f"url\n{A}\n{B}"]
    samples = [text.encode(encoding) for text in lists for encoding in ("utf-8", "utf-8", "utf-16")]
    read = as_file(tmp_path / "list", lambda path: read_list(path, None, "it")[0])
    words = [*ADDRESS_WORDS, b'"', b";", b",", b"url", b"file:///a"]
    for content, files in outcomes(read, mutants(samples, count, words)):
        assert len({file.name for file in files}) == len(files) > 0
        for name, url, host in files:
            assert host_of(url) == host
            assert "@" not in name.split("/")[2]
            # Quotes and a few invisible characters are taken out.
            if content.isascii() and not {0, 0x1A} & set(content):
                assert url.replace('"', "") in content.decode().replace('"', "")


def test_no_address_in_a_list_names_a_file_or_a_member_outside_its_pack(tmp_path):
    names = ["..%2F..%2Fout", "a%2F..", "$(mkdir%20ran)", "a?name=../../out", "x" * 5000]
    (folder := tmp_path / "1" / "2").mkdir(parents=True)
    with Server() as server, patch.object(server, "take", lambda _: (b"data", NO_FAULT)):
        (tmp_path / "list").write_text("\n".join(map(server.url, names)))
        files, _ = read_list(tmp_path / "list", None, "it")
        ListDownload(files, folder, folder, label="it").run(ConnectionOptions(1))
    assert set(read_tree(tmp_path)) == {"list", "1/2/pack-00000.tar", "1/2/pack-00000.json"}
    with tarfile.open(folder / "pack-00000.tar") as pack:
        assert [bool(re.fullmatch(r"\d+-[\w.-]+", n)) for n in pack.getnames()] == [True] * 5


@rounds(1000)
def test_a_damaged_journal_gives_only_files_that_were_written(count, tmp_path):
    sample = journalled(tmp_path)["a"].path.read_bytes()
    read = as_file(tmp_path / "damaged", lambda path: list(read_journal(path, CONTENTS)))
    for _, files in outcomes(read, mutants([sample], count, [*JSON, b"[" * 5000, b"-74", b"-75"])):
        assert all(b"".join(file.chunks()) in CONTENTS.values() for _, file in files)


def test_a_journal_that_leads_back_to_its_own_line_ends(tmp_path):
    path = journalled(tmp_path)["a"].path
    path.write_bytes(path.read_bytes() + b'["d", -15, ""]\n')
    read = lambda path: [name for name, _ in read_journal(path, CONTENTS)]  # noqa: E731
    assert list(outcomes(read, [path])) == [(path, list(CONTENTS))]


@rounds(1000)
def test_a_damaged_index_gives_places_within_its_pack_or_no_pack(count, tmp_path):
    files = [*journalled(tmp_path).items(), ("d", "HTTP 404")]
    whole = write_pack(pack_path(tmp_path, 0), 1, files, lambda: None, lambda: None)
    cases = mutants([json.dumps(json.loads(whole.index.read_text())).encode()], count, JSON)
    for _, pack in outcomes(as_file(whole.index, read_pack), cases):
        assert pack is None or pack.files
        for file in pack.files.values() if pack else ():
            assert isinstance(file, str | StoredFile)
            assert isinstance(file, str) or len(b"".join(file.chunks())) == file.size


@rounds(120)
def test_a_download_with_a_damaged_record_gives_the_file_or_an_error(count, tmp_path):
    (source := tmp_path / "source").write_bytes(NOISE)
    url, status, work = source.as_uri(), source.stat(), tmp_path / "work"

    def stop_and_resume(record):
        shutil.rmtree(work, ignore_errors=True)
        with PartialFile(work, Expected(), "it", Preemption()) as partial:
            partial.begin(url, Version(len(NOISE), f"{status.st_ino}-{status.st_mtime_ns}"), 0)
            partial.append(NOISE[:300])
            partial.save()
        stored = (work / STATE_NAME).read_bytes()
        (work / STATE_NAME).write_bytes(stored if record is None else record)
        download([url], work / "target", work, Expected(), label="it")
        return stored, (work / "target").read_bytes()

    sample = json.dumps(json.loads(stop_and_resume(None)[0])).encode()
    for _, (_, content) in outcomes(stop_and_resume, mutants([sample], count, JSON)):
        assert content == NOISE


@rounds(60)
def test_an_unpacking_with_a_damaged_record_gives_the_files_or_an_error(count, tmp_path):
    (tmp_path / "source").write_bytes(tar(FILES))
    arguments = (tmp_path / "source", tmp_path / "target")
    with patch.object(compression, "CHUNK_BYTES", 300), pytest.raises(Paused):
        decompress(
            *arguments, tmp_path / "stopped", label="it", identity="1", preemption=StopAt(14)
        )
    (record,) = tmp_path.glob(f"stopped/*/{RECORD}")
    assert b"a.txt" in record.read_bytes()

    def resume(content):
        shutil.rmtree(tmp_path / "work", ignore_errors=True)
        record.write_bytes(content)
        work = shutil.copytree(tmp_path / "stopped", tmp_path / "work")
        decompress(*arguments, work, label="it", identity="1")
        return read_tree(tmp_path / "target")

    for _, files in outcomes(resume, mutants([record.read_bytes()], count, JSON)):
        assert files == FILES


def index_of(provenance):
    files = dict.fromkeys(["manifest.json", "shard-00000.h5"], Expected(7, sha256="a" * 64))
    return json.dumps(Reference(files, provenance).document()).encode()


@rounds(1500)
def test_a_damaged_reference_names_only_a_datasets_files_and_fits_a_receipt(count, tmp_path):
    sample = index_of({"dataset": "d", "tasks": [{"settings": {"lr": 0.5, "size": [1, 2]}}]})
    read = as_file(tmp_path / "index", lambda path: read_reference(path, "it"))
    words = [*JSON, b"../", b"/", b"\\n", b'"receipt.json"', b"[" * 5000]
    for content, reference in outcomes(read, mutants([sample], count, words)):
        stated = json.loads(content)
        assert json.loads(json.dumps(reference.provenance, allow_nan=False)) == stated["provenance"]
        assert reference.files.keys() == stated["files"].keys()
        for name, file in reference.files.items():
            assert re.fullmatch(r"manifest\.json|shard-\d+\.h5", name)
            assert (type(file.size), len(bytes.fromhex(file.sha256))) == (int, 32)
            assert 0 <= file.size < 2**63


def test_provenance_may_be_nested_just_up_to_its_limit(tmp_path):
    read, provenance = as_file(tmp_path / "index", lambda path: read_reference(path, "it")), {}
    for _ in range(MAX_PROVENANCE_DEPTH - 1):
        provenance = {"facts": provenance}
    assert read(index_of(provenance)).provenance == provenance
    with pytest.raises(LonghaulError, match="more than 100 levels"):
        read(index_of({"facts": provenance}))
