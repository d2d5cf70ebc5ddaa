"""Zip and tar files, and compressed streams. Their members, names and comments are read and edited."""

import bz2
import copy
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any

from partseal.content.documents.visit import Visit

_LOCAL_HEADER, _END = b"PK\x03\x04", b"PK\x05\x06"
_HAS_EXTRA, _HAS_NAME, _HAS_COMMENT = 4, 8, 16


def ends_as_zip(data: bytes) -> bool:
    return data.rfind(_END, -(1 << 16) - 22) >= 0 and _LOCAL_HEADER in data and zipfile.is_zipfile(BytesIO(data))


def visit_zip(data: bytes, visit: Visit) -> bytes:
    package = Zip(data, visit)
    names = _edited_names([info.filename for info, _ in package.members], visit)
    return package.with_members([visit.file(content) for _, content in package.members], names)


def zip_after_other_bytes(data: bytes, visit: Visit) -> bytes:
    visit_zip(data, visit)
    return data


class Zip:
    """The members that can be read, and a way to write them back."""

    def __init__(self, data: bytes, visit: Visit) -> None:
        self._data = data
        with zipfile.ZipFile(BytesIO(data)) as archive:
            self._listed = archive.infolist()
            visit.count_bytes(sum(info.file_size for info in self._listed))
            self.members = [*_zip_members(archive, visit)]
            self._comments = [archive.comment, *(info.comment for info in self._listed)]
            unlisted = b"\0".join(_between_members(data, archive))
        if _LOCAL_HEADER in unlisted:
            visit.gap("damaged", "it is a zip file with members that its index leaves out, or holds one")
        visit.binary(unlisted)
        self._edited_comments = [visit.plain(each) if each else each for each in self._comments]

    def with_members(self, contents: list[bytes], names: list[str] | None = None) -> bytes:
        before = [content for _, content in self.members], [info.filename for info, _ in self.members]
        after = contents, names or before[1]
        if len(self.members) < len(self._listed) or (after == before and self._edited_comments == self._comments):
            return self._data
        with zipfile.ZipFile(out := BytesIO(), "w") as archive:
            archive.comment = self._edited_comments[0]
            for old, content, name, comment in zip(self._listed, *after, self._edited_comments[1:], strict=True):
                # A new entry, since an extra field may hold the old name again.
                info = zipfile.ZipInfo(name, old.date_time)
                info.compress_type, info.comment = old.compress_type, comment
                info.create_system, info.external_attr = old.create_system, old.external_attr
                archive.writestr(info, content)
        return out.getvalue()


def visit_tar(data: bytes, visit: Visit) -> bytes:
    # Without `ignore_zeros`, a second archive that follows the first would stay unread.
    with tarfile.open(fileobj=BytesIO(data), mode="r:", ignore_zeros=True) as archive:
        infos, contents, end = [], [], 0
        for info in archive:
            visit.count_bytes(info.size)
            file = archive.extractfile(info) if not (info.islnk() or info.issym()) else None
            visit.count_file()
            visit.binary(data[end : info.offset])
            infos.append(info)
            contents.append(file.read() if file else b"")
            end = archive.offset
    visit.binary(data[end:])
    names = _edited_names([info.name for info in infos], visit)
    edited, changed = [], False
    for old, name, content in zip(infos, names, contents, strict=True):
        info, new = copy.copy(old), visit.file(content) if content else b""
        info.name, info.size = name, len(new)
        info.linkname, info.uname, info.gname = map(visit.text, (old.linkname, old.uname, old.gname))
        more = {key: value for key, value in old.pax_headers.items() if key not in ("mtime", "atime", "ctime", "size")}
        changed |= (new, name, info.linkname, info.uname) != (content, old.name, old.linkname, old.uname)
        changed |= info.gname != old.gname or [*map(visit.text, more.values())] != [*more.values()]
        info.pax_headers = {}
        edited.append((info, new))
    if not changed or any(info.issparse() for info in infos):
        return data
    with tarfile.open(fileobj=(out := BytesIO()), mode="w") as archive:
        for info, content in edited:
            archive.addfile(info, BytesIO(content))
    return out.getvalue()


def visit_gzip(data: bytes, visit: Visit) -> bytes:
    streams = [*_streams(data, lambda: zlib.decompressobj(31), visit)]
    named = "\n".join(_gzip_header(data, at) for at, _ in streams)
    content = b"".join(each for _, each in streams)
    edited, renamed = visit.file(content), visit.text(named) != named
    return gzip.compress(edited, 6, mtime=0) if renamed or edited != content else data


def visit_bzip2(data: bytes, visit: Visit) -> bytes:
    content = b"".join(each for _, each in _streams(data, bz2.BZ2Decompressor, visit))
    return data if (edited := visit.file(content)) == content else bz2.compress(edited)


def visit_xz(data: bytes, visit: Visit) -> bytes:
    content = b"".join(each for _, each in _streams(data, lzma.LZMADecompressor, visit))
    return data if (edited := visit.file(content)) == content else lzma.compress(edited, preset=1)


def _zip_members(archive: zipfile.ZipFile, visit: Visit) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    for info in archive.infolist():
        visit.binary(info.extra if info.extra.find(b"up") >= 0 else b"")  # Info-ZIP's second name, in UTF-8
        if info.flag_bits & 1:
            visit.text(info.filename)
            visit.gap("encrypted", "it is an encrypted zip file, or holds one")
            continue
        try:
            with archive.open(info) as member:
                # With a size, no more is inflated than the index owned up to. The checksum then fails.
                yield info, member.read(info.file_size + 1)
        except NotImplementedError:
            visit.gap("unsupported", "partseal does not read this zip file's kind of compression")


def _between_members(data: bytes, archive: zipfile.ZipFile) -> Iterator[bytes]:
    done = 0
    for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
        at = info.header_offset
        if done or data.startswith(_LOCAL_HEADER):
            yield data[done:at]
        sizes = (int.from_bytes(data[at + each : at + each + 2], "little") for each in (26, 28))
        done = at + 30 + sum(sizes) + info.compress_size
    yield data[done : archive.start_dir]
    yield data[data.rfind(_END) + 22 + len(archive.comment) :]


def _edited_names(names: list[str], visit: Visit) -> list[str]:
    """Names that became the same are numbered, so that no member is lost on unpacking."""
    taken, edited = {*names}, []
    for number, name in enumerate(names):
        if (new := visit.text(name)) != name and new in taken and not name.endswith("/"):
            folder, slash, base = new.rpartition("/")
            new = f"{folder}{slash}{number} {base}"
        taken.add(new)
        edited.append(new)
    return edited


def _streams(data: bytes, begin: Callable[[], Any], visit: Visit) -> Iterator[tuple[int, bytes]]:
    """Yield where each stream starts, and what it holds. These formats let one follow another."""
    rest = data
    while rest:
        visit.count_file()
        stream = begin()
        content = stream.decompress(rest, visit.room + 1)
        visit.count_bytes(len(content))
        if not stream.eof:
            raise EOFError
        yield len(data) - len(rest), content
        rest = stream.unused_data.lstrip(b"\0")


def _gzip_header(data: bytes, at: int) -> str:
    """Return the file name and the comment, which zlib skips."""
    flags, start = data[at + 3], at + 10
    end = start + (2 + int.from_bytes(data[start : start + 2], "little") if flags & _HAS_EXTRA else 0)
    for flag in (_HAS_NAME, _HAS_COMMENT):
        end = data.index(0, end) + 1 if flags & flag else end
    return data[start:end].replace(b"\0", b"\n").decode(errors="replace")
